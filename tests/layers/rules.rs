//! Which layer may use which, and the search for cycles among the children of one.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::modules::{Kind, Mention, Sources, Tree};
use crate::resolve::target;

/// Each layer, with those that it may use. `main.rs` may use them all, and none may use it.
const LAYERS: [(&str, &[&str]); 9] = [
    ("cli", &["crash", "vm", "image", "host", "api"]),
    ("daemon", &["transport", "engine", "image", "host", "api"]),
    ("transport", &["engine", "host", "api"]),
    ("engine", &["host", "api"]),
    ("crash", &["host", "api"]),
    ("vm", &["host", "api"]),
    ("image", &["host", "api"]),
    ("host", &["api"]),
    ("api", &[]),
];

/// For each child of a layer, the first mention of each sibling that it uses.
type Graph<'a> = BTreeMap<String, BTreeMap<String, &'a Mention>>;

pub fn breaches(sources: &Sources) -> Vec<String> {
    let tree = Tree::parse(sources);
    let mut found = Vec::new();
    for file in sources.keys().filter(|file| !tree.files.contains(*file)) {
        found.push(format!("{file}: no plain `mod` declaration leads to it"));
    }
    let (mut graph, mut reported) = (Graph::new(), BTreeSet::new());
    for mention in &tree.mentions {
        let (Some(layer), Some(to)) = (mention.module.first(), target(&tree, mention)) else {
            continue;
        };
        let other = to.first().map_or("main.rs", String::as_str);
        if other == layer {
            add_edge(&mut graph, mention, &to);
        } else if allowed(layer).is_some_and(|allowed| !allowed.contains(&other))
            && reported.insert((&mention.module, other.to_owned()))
        {
            found.push(format!("{}: {layer} may not use {other}", mention.place));
        }
    }
    for module in tree.modules.keys() {
        if let [layer] = &module[..]
            && allowed(layer).is_none()
        {
            found.push(format!("{layer} is not a layer"));
        }
    }
    found.extend(graph.keys().filter_map(|start| cycle(&graph, start)));
    found
}

fn allowed(layer: &str) -> Option<&'static [&'static str]> {
    let row = LAYERS.iter().find(|(name, _)| *name == layer);
    row.map(|(_, allowed)| *allowed)
}

fn node(module: &[String]) -> String {
    let child = module.get(1).map_or("mod.rs", String::as_str);
    format!("{}/{child}", module[0])
}

fn add_edge<'a>(graph: &mut Graph<'a>, mention: &'a Mention, to: &[String]) {
    // Whoever uses a re-export of the layer depends on its source. `mod.rs` itself does not.
    let passes_on = mention.kind == Kind::Export && mention.module.len() == 1;
    let (from, to) = (node(&mention.module), node(to));
    if !mention.in_test && !passes_on && from != to {
        graph.entry(from).or_default().entry(to).or_insert(mention);
    }
}

/// The shortest cycle in which `start` comes first by name, so that none is reported twice.
fn cycle(graph: &Graph, start: &String) -> Option<String> {
    let mut routes = VecDeque::from([(start, format!("cycle: {start}"))]);
    let mut seen = Vec::new();
    while let Some((from, route)) = routes.pop_front() {
        for (to, mention) in graph.get(from).into_iter().flatten() {
            let route = format!("{route} -> {to} ({})", mention.place);
            if to == start {
                return Some(route);
            }
            if to > start && !seen.contains(&to) {
                seen.push(to);
                routes.push_back((to, route));
            }
        }
    }
    None
}
