//! Where a path leads: to the crate's root, to a layer's `mod.rs`, or to one of a layer's children.

use crate::modules::{Kind, Mention, Segments, Tree};

const LIBRARY: &str = "tcmu_mem";
/// Glob imports may lead to each other.
const MOST_HOPS: usize = 8;

enum Found {
    Module(Segments),
    /// An item of this module.
    Item(Segments),
}

struct Resolver<'a> {
    tree: &'a Tree,
    layer: Option<&'a String>,
}

/// The module that a mention names, or whose item it names. None for other crates and for variables.
pub fn target(tree: &Tree, mention: &Mention) -> Option<Segments> {
    let resolver = Resolver {
        tree,
        layer: mention.module.first(),
    };
    match resolver.follow(&mention.module, &mention.path, MOST_HOPS)? {
        // One word in an expression or a type is never a module, but a variable may have its name.
        Found::Module(_) if mention.kind == Kind::Inline && mention.path.len() == 1 => None,
        Found::Module(module) | Found::Item(module) => Some(module),
    }
}

impl Resolver<'_> {
    fn follow(&self, from: &[String], path: &[String], hops: usize) -> Option<Found> {
        let mut module = from.to_vec();
        for (index, name) in path.iter().enumerate() {
            match name.as_str() {
                "crate" | LIBRARY => module.clear(),
                "super" => _ = module.pop(),
                "self" => {}
                // What another layer re-exports is still reached through that layer.
                _ if !module.is_empty() && module.first() != self.layer => {
                    return Some(Found::Item(module));
                }
                _ => match self.look_up(&module, name, hops.checked_sub(1)?) {
                    Some(Found::Module(inner)) => module = inner,
                    // So is what a child of this layer re-exports.
                    _ if index > 0 && module.len() > 1 => return Some(Found::Item(module)),
                    item => return item,
                },
            }
        }
        Some(Found::Module(module))
    }

    fn look_up(&self, module: &[String], name: &String, hops: usize) -> Option<Found> {
        let child = [module, std::slice::from_ref(name)].concat();
        if self.tree.modules.contains_key(&child) {
            return Some(Found::Module(child));
        }
        let scope = self.tree.modules.get(module)?;
        if scope.items.contains(name) {
            return Some(Found::Item(module.to_vec()));
        }
        if let Some(path) = scope.imports.get(name) {
            return self.follow(module, path, hops);
        }
        // A glob's own first word is not looked up in the globs, or the search would branch without end.
        let mut globs = scope.globs.iter().filter(|glob| glob[0] != *name);
        globs.find_map(|glob| match self.follow(module, glob, hops.min(2))? {
            Found::Module(source) => self.look_up(&source, name, hops.checked_sub(1)?),
            Found::Item(_) => None,
        })
    }
}
