//! No message below `cli` names a flag, since a library or targetcli may show it.

use syn::visit::Visit;
use syn::{Attribute, ItemMod, LitStr, Macro};

use crate::modules::Sources;

/// Commands of other programs, which keep their flags, and the words that rules and throttles are parsed from.
const OTHERS: [&str; 4] = [
    "blockdev --rereadpt",
    "ntfsclone --restore-image",
    " --{flag} ",
    "--{} {value}",
];
/// The layers that print commands for users to paste are left out.
const LAYERS: [&str; 6] = [
    "api/",
    "daemon/",
    "engine/",
    "host/",
    "image/",
    "transport/",
];

#[derive(Default)]
struct Texts(Vec<String>);

impl Visit<'_> for Texts {
    fn visit_attribute(&mut self, _: &Attribute) {}

    fn visit_item_mod(&mut self, module: &ItemMod) {
        if module.ident != "tests" {
            syn::visit::visit_item_mod(self, module);
        }
    }

    fn visit_lit_str(&mut self, text: &LitStr) {
        self.0.push(text.value());
    }

    fn visit_macro(&mut self, call: &Macro) {
        let texts = call
            .tokens
            .clone()
            .into_iter()
            .filter_map(|token| syn::parse2::<LitStr>(token.into()).ok());
        self.0.extend(texts.map(|text| text.value()));
    }
}

pub fn naming_flags(sources: &Sources) -> Vec<String> {
    let is_checked = |file: &str| {
        LAYERS.iter().any(|layer| file.starts_with(layer))
            && !file.contains("test")
            && !file.ends_with("format_1.rs")
    };
    let mut found = Vec::new();
    for (file, source) in sources.iter().filter(|(file, _)| is_checked(file)) {
        let mut texts = Texts::default();
        texts.visit_file(&syn::parse_file(source).unwrap());
        let names_one = |text: &&String| {
            let is_sentence = text.starts_with("--") && text.contains(' ') && !text.contains('=');
            (text.contains(" --") || is_sentence)
                && !OTHERS.iter().any(|other| text.contains(other))
        };
        found.extend(
            texts
                .0
                .iter()
                .filter(names_one)
                .map(|text| format!("{file}: {text}")),
        );
    }
    found
}

#[test]
fn a_flag_is_found_in_a_message_and_not_in_a_comment() {
    let source = r#"/// See --size.
        fn f() { run("--retry"); refuse!(InUse, "add --force") }"#;
    let sources = Sources::from_iter([("daemon/a.rs".to_owned(), source.to_owned())]);
    assert_eq!(naming_flags(&sources), ["daemon/a.rs: add --force"]);
}
