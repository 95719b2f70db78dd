//! Any text as a cfgstring, and as each kind of value that users type.
#![no_main]

use tcmu_mem_fuzz::api::{self, DiskSpec, Options, Rule};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(options) = Options::from_cfgstring(text)
        && let Ok(written) = options.to_cfgstring()
    {
        assert!(!written.contains([',', ' ', ':']));
        assert_eq!(Options::from_cfgstring(&written), Ok(options));
    }
    let _ = DiskSpec::of_backstore("d", 1 << 20, 512, text);
    if let Ok(rule) = Rule::parse(text) {
        let printed = rule.to_string();
        assert_eq!(
            Rule::parse(&printed).map(|rule| rule.to_string()),
            Ok(printed)
        );
    }
    let _ = api::parse_size(text).map(api::human_size);
    let _ = (
        api::parse_timeout(text),
        api::parse_portal(text),
        api::NbdAddress::parse(text),
    );
});
