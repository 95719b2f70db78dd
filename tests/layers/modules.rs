//! The modules of a source tree: the names that each has, and the paths that it mentions.

use std::collections::{BTreeMap, BTreeSet};

use proc_macro2::{Ident, Spacing, TokenStream, TokenTree};
use syn::ext::IdentExt;
use syn::visit::{self, Visit};
use syn::{Attribute, Item, UseTree, Visibility};

/// Each file's text, by its path under `src`.
pub type Sources = BTreeMap<String, String>;
pub type Segments = Vec<String>;

#[derive(Default)]
pub struct Module {
    pub items: BTreeSet<String>,
    pub imports: BTreeMap<String, Segments>,
    pub globs: Vec<Segments>,
}

pub struct Mention {
    pub module: Segments,
    pub path: Segments,
    /// `FILE:LINE`.
    pub place: String,
    pub in_test: bool,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Inline,
    Import,
    Export,
}

#[derive(Default)]
pub struct Tree {
    pub modules: BTreeMap<Segments, Module>,
    pub mentions: Vec<Mention>,
    /// Those that a `mod` declaration leads to.
    pub files: BTreeSet<String>,
}

impl Tree {
    /// The program and the library count as one crate, since the first imports the second.
    pub fn parse(sources: &Sources) -> Tree {
        let mut reader = Reader {
            sources,
            tree: Tree::default(),
            module: Vec::new(),
            file: String::new(),
            in_test: false,
        };
        reader.read_file("main.rs");
        reader.read_file("lib.rs");
        reader.tree
    }
}

struct Reader<'a> {
    sources: &'a Sources,
    tree: Tree,
    module: Segments,
    file: String,
    in_test: bool,
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| {
        attribute.path().is_ident("cfg")
            && attribute
                .parse_args::<Ident>()
                .is_ok_and(|word| word == "test")
    })
}

fn name_and_attributes(item: &Item) -> (Option<&Ident>, &[Attribute]) {
    match item {
        Item::Const(item) => (Some(&item.ident), &item.attrs),
        Item::Enum(item) => (Some(&item.ident), &item.attrs),
        Item::Fn(item) => (Some(&item.sig.ident), &item.attrs),
        Item::Static(item) => (Some(&item.ident), &item.attrs),
        Item::Struct(item) => (Some(&item.ident), &item.attrs),
        Item::Trait(item) => (Some(&item.ident), &item.attrs),
        Item::Type(item) => (Some(&item.ident), &item.attrs),
        Item::Union(item) => (Some(&item.ident), &item.attrs),
        Item::Macro(item) => (item.ident.as_ref(), &item.attrs),
        Item::Impl(item) => (None, &item.attrs),
        Item::Mod(item) => (None, &item.attrs),
        Item::Use(item) => (None, &item.attrs),
        _ => (None, &[]),
    }
}

fn names(path: &[Ident]) -> Segments {
    path.iter().map(|name| name.unraw().to_string()).collect()
}

impl Reader<'_> {
    fn read_file(&mut self, name: &str) {
        let Some(text) = self.sources.get(name) else {
            return;
        };
        let file = syn::parse_file(text).unwrap_or_else(|error| panic!("{name}: {error}"));
        self.tree.files.insert(name.to_owned());
        let outer = std::mem::replace(&mut self.file, name.to_owned());
        self.scope();
        self.under(&file.attrs, |reader| reader.visit_file(&file));
        self.file = outer;
    }

    fn scope(&mut self) -> &mut Module {
        self.tree.modules.entry(self.module.clone()).or_default()
    }

    fn under(&mut self, attributes: &[Attribute], read: impl FnOnce(&mut Self)) {
        let outer = self.in_test;
        self.in_test |= is_for_tests(attributes);
        read(self);
        self.in_test = outer;
    }

    fn mention(&mut self, path: &[Ident], kind: Kind) {
        let Some(last) = path.last() else { return };
        self.tree.mentions.push(Mention {
            module: self.module.clone(),
            path: names(path),
            place: format!("{}:{}", self.file, last.span().start().line),
            in_test: self.in_test,
            kind,
        });
    }

    fn read_use(&mut self, mut path: Vec<Ident>, tree: &UseTree, kind: Kind) {
        let (name, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.clone());
                return self.read_use(path, &step.tree, kind);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.read_use(path.clone(), tree, kind);
                }
                return;
            }
            UseTree::Glob(_) => {
                self.scope().globs.push(names(&path));
                return self.mention(&path, kind);
            }
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(&leaf.rename)),
        };
        if name != "self" || path.is_empty() {
            path.push(name.clone());
        }
        let alias = alias.or(path.last()).unwrap().unraw().to_string();
        self.scope().imports.insert(alias, names(&path));
        self.mention(&path, kind);
    }

    /// A macro's or an attribute's arguments have no grammar, so any `a::b::c` in them counts.
    fn read_tokens(&mut self, tokens: TokenStream, prefix: &[Ident]) {
        let (mut path, mut joined, mut is_member) = (prefix.to_vec(), true, false);
        let mut tokens = tokens.into_iter().peekable();
        while let Some(token) = tokens.next() {
            let is = |token: &TokenTree, sign| matches!(token, TokenTree::Punct(punct) if punct.as_char() == sign);
            let is_joint =
                matches!(&token, TokenTree::Punct(punct) if punct.spacing() == Spacing::Joint);
            if is(&token, ':') && is_joint && tokens.next_if(|next| is(next, ':')).is_some() {
                joined = true;
                continue;
            }
            if let (TokenTree::Group(group), true) = (&token, joined) {
                self.read_tokens(group.stream(), &path);
                path.clear();
            } else {
                if !joined {
                    self.mention(&path, Kind::Inline);
                    path.clear();
                }
                match &token {
                    TokenTree::Ident(name) if !is_member => path.push(name.clone()),
                    TokenTree::Group(group) => self.read_tokens(group.stream(), &[]),
                    _ => {}
                }
            }
            (joined, is_member) = (false, is(&token, '.'));
            if is_member && tokens.next_if(|next| is_joint && is(next, '.')).is_some() {
                is_member = false;
            }
            if is(&token, ',') {
                (path, joined) = (prefix.to_vec(), !prefix.is_empty());
            }
        }
        if !joined {
            self.mention(&path, Kind::Inline);
        }
    }
}

impl Visit<'_> for Reader<'_> {
    fn visit_item(&mut self, item: &Item) {
        let (name, attributes) = name_and_attributes(item);
        self.scope()
            .items
            .extend(name.map(|name| name.unraw().to_string()));
        self.under(attributes, |reader| visit::visit_item(reader, item));
    }

    fn visit_impl_item_fn(&mut self, item: &syn::ImplItemFn) {
        self.under(&item.attrs, |reader| {
            visit::visit_impl_item_fn(reader, item)
        });
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        self.module.push(item.ident.unraw().to_string());
        self.scope();
        match &item.content {
            Some((_, items)) => items.iter().for_each(|item| self.visit_item(item)),
            None => {
                let stem = self.module.join("/");
                self.read_file(&format!("{stem}.rs"));
                self.read_file(&format!("{stem}/mod.rs"));
            }
        }
        self.module.pop();
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        let kind = match item.vis {
            Visibility::Inherited => Kind::Import,
            _ => Kind::Export,
        };
        self.read_use(Vec::new(), &item.tree, kind);
    }

    /// `pub(super)` names a module without using it.
    fn visit_visibility(&mut self, _: &Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        let segments = path.segments.iter().map(|segment| segment.ident.clone());
        self.mention(&segments.collect::<Vec<_>>(), Kind::Inline);
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.read_tokens(call.tokens.clone(), &[]);
    }

    fn visit_meta_list(&mut self, list: &syn::MetaList) {
        self.read_tokens(list.tokens.clone(), &[]);
    }
}
