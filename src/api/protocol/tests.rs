//! The protocol. A change to a message that these lists notice needs a new `PROTOCOL`.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use crate::api::*;

/// Requests as the first release sends them.
const VERSION_1: &[&str] = &[
    r#""Status""#,
    r#""List""#,
    r#"{"Create":{"name":"d","size":512,"block_size":null,"timeout_seconds":null,"options":{"physical":null,"limit":null,"serial":null,"vendor":null,"product":null,"read_only":false,"rotational":false,"allow_erase":false,"from":null,"cache":"volatile","origin":"run"},"contents":{"Clone":{"name":"e","tag":null}},"way":"Loop","paths":1,"faults":[],"owned":true}}"#,
    r#"{"Attach":{"name":"d","way":{"Iscsi":{"portal":"127.0.0.1:3260","allow":["iqn.a"],"chap":["me","secret"]}}}}"#,
    r#"{"Attach":{"name":"d","way":{"NbdDevice":{"sockets":2}}}}"#,
    r#"{"Attach":{"name":"d","way":{"NbdListener":{"unix":"/d.sock"}}}}"#,
    r#"{"Detach":{"name":"d","device":null}}"#,
    r#"{"Resize":{"name":"d","size":1024}}"#,
    r#"{"Delete":{"what":{"name":"d","tag":"t"},"force":true}}"#,
    r#""DeleteOwned""#,
    r#"{"Stats":{"name":null}}"#,
    r#"{"Trace":{"name":"d","duration":{"secs":1,"nanos":0}}}"#,
    r#"{"Snapshot":{"name":"d","tag":"t"}}"#,
    r#"{"Rollback":{"name":"d","tag":"t"}}"#,
    r#"{"Save":{"name":"d","tag":null}}"#,
    r#"{"FaultAdd":{"name":"d","rule":{"kind":"error","on":"any","lba":{"first":1,"last":2},"after":0,"count":1,"chance":0.5,"seed":0,"sense":[3,17,0],"delay":null}}}"#,
    r#"{"FaultList":{"name":"d"}}"#,
    r#"{"FaultClear":{"name":"d","id":null}}"#,
    r#"{"PowerCut":{"name":"d","cut":{"keep":"none","seed":0,"after":1}}}"#,
    r#"{"PowerOn":{"name":"d","force":false}}"#,
];
/// Those that only a later version has.
const VERSION_2: &[&str] = &[
    r#"{"Create":{"name":"d","size":512,"block_size":null,"timeout_seconds":null,"options":{"physical":null,"limit":null,"serial":null,"vendor":null,"product":null,"read_only":false,"rotational":false,"allow_erase":false,"from":null,"cache":null,"persist":true,"origin":null},"contents":"Empty","way":"Ublk","paths":1,"faults":[],"owned":false}}"#,
    r#"{"GrantOwned":{"uid":1}}"#,
    r#""KeepOwned""#,
];
const VERSION_3: &[&str] = &[
    r#"{"Path":{"name":"d","device":"sda","state":"non-optimized"}}"#,
    r#"{"Log":{"name":"d"}}"#,
    r#"{"RestartLog":{"name":"d"}}"#,
    r#"{"Mark":{"name":"d","text":"t"}}"#,
    r#"{"Replay":{"source":"s","name":"d","point":{"at":2,"lost":[{"entry":1,"part":[0,512]}]}}}"#,
    r#"{"Diff":{"one":{"name":"d","tag":null},"other":{"name":"d","tag":"t"}}}"#,
    r#"{"Export":{"name":"d","tag":null}}"#,
    r#"{"Create":{"name":"d","size":null,"block_size":null,"timeout_seconds":null,"options":{"physical":null,"limit":null,"serial":null,"vendor":null,"product":null,"read_only":false,"rotational":false,"allow_erase":false,"from":"/i","cache":null,"image":{"format":"raw","allow_backing":true},"origin":null},"contents":"Empty","way":"Loop","paths":1,"faults":[],"owned":false}}"#,
    r#"{"Eject":{"name":"d","force":true}}"#,
    r#"{"Insert":{"name":"d","image":false}}"#,
    r#"{"Health":{"name":"d","change":{"set":{"temperature":40,"predict_failure":true,"fail_self_test":false},"reset":false}}}"#,
    r#"{"FaultAdd":{"name":"d","rule":{"kind":"short","on":null,"lba":null,"after":0,"count":null,"chance":null,"seed":0,"sense":null,"delay":null}}}"#,
    r#"{"Create":{"name":"d","size":512,"block_size":null,"timeout_seconds":null,"options":{"physical":null,"limit":null,"serial":null,"vendor":null,"product":null,"read_only":false,"rotational":false,"allow_erase":false,"from":null,"cache":null,"model":{"revision":null,"lowest_aligned":7,"io_min":null,"io_opt":0,"max_transfer":null,"discard":{"unmap":true,"write_same_16":false,"write_same_10":false},"discard_granularity":null,"discard_alignment":null,"discard_max":null,"discard_zeroes":false,"write_same_max":null,"removable":true,"ignore_eject":false,"type":"disk","zoned":null,"zone_conventional":null,"zone_max_open":null,"alua":false,"multi_lun":false,"record":false},"origin":null},"contents":"Empty","way":"Loop","paths":1,"faults":[],"owned":false}}"#,
];

const VERSION_4: &[&str] = &[
    r#"{"OfLog":{"Details":{"name":"d"}}}"#,
    r#"{"SaveFromPool":{"name":"d","tag":null}}"#,
    r#"{"Throttle":{"name":"d","change":{"figures":{"like":"hdd","iops":null,"bandwidth":null,"latency":null,"latency_seed":null},"on":null,"off":false}}}"#,
    r#"{"PowerCycle":{"disks":[["d",null]],"how":{"keep":"none","seed":0,"kill":false}}}"#,
    r#"{"Create":{"name":"d","size":null,"block_size":null,"timeout_seconds":null,"options":{"physical":null,"limit":null,"serial":null,"vendor":null,"product":null,"read_only":false,"rotational":false,"allow_erase":false,"from":null,"cache":null,"origin":null},"turned_off":["rotational"],"contents":{"Clone":{"name":"e","tag":null}},"way":"Loop","paths":1,"faults":[],"owned":false}}"#,
];

/// What the daemon makes of these lines, and what it sends after its greeting if it then warns and fails.
fn exchange(lines: &[&str]) -> (Result<Request>, String) {
    let (mut client, daemon) = UnixStream::pair().unwrap();
    writeln!(client, "{}", lines.join("\n")).unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    let mut connection = Connection::new(daemon);
    let request = connection.accept_request();
    connection.warn("mind".into());
    connection.reply::<()>(Err(error!(InUse, "no"))).unwrap();
    drop(connection);
    let mut sent = String::new();
    client.read_to_string(&mut sent).unwrap();
    (request, sent.split_once('\n').unwrap().1.to_owned())
}

fn refusal(line: &str) -> Error {
    exchange(&[r#"{"protocol":2}"#, line]).0.err().expect(line)
}

#[test]
fn every_request_is_on_the_wire_as_its_version_has_it() {
    assert_eq!(PROTOCOL, 4);
    let lines = || {
        VERSION_1
            .iter()
            .chain(VERSION_2)
            .chain(VERSION_3)
            .chain(VERSION_4)
    };
    for line in lines() {
        assert_eq!(
            serde_json::to_string(&exchange(&[r#"{"protocol":2}"#, line]).0.unwrap()).unwrap(),
            *line
        );
    }
    for (version, lines) in [
        (1, VERSION_1),
        (2, VERSION_2),
        (3, VERSION_3),
        (4, VERSION_4),
    ] {
        assert!(
            lines
                .iter()
                .all(|line| exchange(&[line]).0.unwrap().needs_protocol() == version)
        );
    }
    // serde lists the requests when it meets an unknown one.
    let listed = serde_json::from_str::<Request>(r#""?""#)
        .err()
        .unwrap()
        .to_string();
    for name in listed.split('`').skip(3).step_by(2) {
        assert!(
            lines().any(|line| line
                .trim_start_matches('{')
                .starts_with(&format!("\"{name}\""))),
            "{name}"
        );
    }
}

#[test]
fn each_client_is_answered_in_its_own_version() {
    let (request, sent) = exchange(&[r#""DeleteOwned""#]);
    assert!(matches!(request, Ok(Request::DeleteOwned)));
    assert_eq!(sent, "{\"Err\":\"no\"}\n");
    assert_eq!(
        exchange(&[r#"{"protocol":2}"#, r#""List""#]).1,
        "{\"Warning\":\"mind\"}\n{\"Refused\":{\"kind\":\"in-use\",\"message\":\"no\"}}\n"
    );
    let refusal = exchange(&[r#"{"protocol":99}"#]).0.err().unwrap();
    assert!(refusal.kind == ErrorKind::Protocol && refusal.message.contains("protocol 99"));
}

#[test]
fn an_unknown_field_is_refused_by_name_at_any_depth() {
    for line in VERSION_1
        .iter()
        .chain(VERSION_2)
        .chain(VERSION_3)
        .chain(VERSION_4)
    {
        for (at, _) in line.match_indices('{') {
            let changed = format!("{}\"colour\":1,{}", &line[..=at], &line[at + 1..]);
            let refusal = refusal(&changed);
            assert!(
                refusal.kind == ErrorKind::Protocol && refusal.message.contains("\"colour\""),
                "{changed}: {refusal}"
            );
        }
    }
    assert!(
        !refusal(r#"{"Resize":{"name":"d","size":"secret"}}"#)
            .message
            .contains("secret")
    );
}

#[test]
fn the_daemon_refuses_what_the_command_line_would() {
    for (good, bad) in [
        (r#""name":"d","size":512"#, r#""name":"../d","size":512"#),
        (r#""block_size":null"#, r#""block_size":0"#),
        (r#""timeout_seconds":null"#, r#""timeout_seconds":0"#),
        (r#""physical":null"#, r#""physical":1000"#),
        (r#""serial":null"#, r#""serial":"a\nb""#),
        (r#""paths":1"#, r#""paths":17"#),
        (
            "127.0.0.1:3260\",\"allow\":[\"iqn.a",
            "127.0.0.1:3260\",\"allow\":[\"../a",
        ),
        (r#""sockets":2"#, r#""sockets":0"#),
        (
            r#"{"Snapshot":{"name":"d","tag":"t""#,
            r#"{"Snapshot":{"name":"d","tag":"""#,
        ),
        (r#""first":1"#, r#""first":3"#),
        (r#""chance":0.5"#, r#""chance":2"#),
        (r#""secs":1"#, r#""secs":18446744073709551615"#),
    ] {
        let line = VERSION_1
            .iter()
            .find(|line| line.contains(good))
            .expect(good);
        assert_eq!(
            refusal(&line.replace(good, bad)).kind,
            ErrorKind::Invalid,
            "{bad}"
        );
    }
}

#[test]
fn a_rule_prints_as_it_is_typed() {
    for text in [
        "error --on write --lba 1-2 --after 3 --count 4 --chance 0.5 --seed 6 --sense 0B/00/06",
        "delay --on any --delay 1s500ms",
    ] {
        assert_eq!(Rule::parse(text).unwrap().to_string(), text);
    }
}

#[test]
fn senseless_rules_are_refused() {
    for text in [
        "",
        "melt",
        "bad-sector",
        "delay",
        "busy --delay 1s",
        "hang --lba 9-1",
        "error --sense 3/11",
        "busy --chance 2",
        "busy --chance NaN",
    ] {
        assert!(Rule::parse(text).is_err(), "{text}");
    }
    for text in ["busy --lba 100", "delay --delay 28s"] {
        let timeout = std::time::Duration::from_secs(30);
        assert!(
            Rule::parse(text)
                .unwrap()
                .validate_for(100, timeout)
                .is_err(),
            "{text}"
        );
    }
}

#[test]
fn a_rule_that_cannot_strike_says_so() {
    let volatile = Options {
        cache: Some(Cache::Volatile),
        ..Options::default()
    };
    let read_only = Options {
        read_only: true,
        ..Options::default()
    };
    for (rule, disk, warnings) in [
        ("error --on flush", &Options::default(), 1),
        ("error --on flush", &volatile, 0),
        ("lost-write", &read_only, 1),
        ("error", &read_only, 0),
        ("error --chance 0", &volatile, 1),
        ("error --seed 1", &volatile, 1),
        ("corrupt --seed 1", &volatile, 0),
    ] {
        assert_eq!(
            Rule::parse(rule).unwrap().warnings(disk).len(),
            warnings,
            "{rule}"
        );
    }
}

#[test]
fn a_kind_that_makes_no_sense_or_that_a_transport_cannot_show_is_refused_by_name() {
    let nbd = Transport::NbdDevice { sockets: 1 };
    for (options, transport, expected) in [
        ("io-min=1000", Transport::Loop, "io-min=1000 does not fit"),
        ("max-transfer=512", Transport::Loop, "max-transfer=512"),
        (
            "discard-alignment=4K",
            Transport::Loop,
            "less than discard-granularity",
        ),
        ("lowest-aligned=16384", Transport::Loop, "at most 16383"),
        ("zoned=3M", Transport::Loop, "a power of two"),
        ("zoned=16M", Transport::Loop, "too small for a whole zone"),
        (
            "zoned=4M;zone-conventional=3",
            Transport::Loop,
            "a sequential one",
        ),
        ("zone-max-open=1", Transport::Loop, "give zoned as well"),
        ("zoned=1M;discard=unmap", Transport::Loop, "cannot discard"),
        ("zoned=1M;removable", Transport::Loop, "does not go with"),
        ("type=cdrom;allow-erase", Transport::Loop, "allow-erase"),
        ("type=cdrom", Transport::Ublk, "ublk cannot show type=cdrom"),
        ("zoned=4M", Transport::Ublk, "a last zone"),
        ("io-opt=12K", Transport::Ublk, "not a power of two"),
        ("max-transfer=none", Transport::Ublk, "max-transfer"),
        ("removable", nbd.clone(), "cannot show removable"),
        ("discard-max=1M", nbd, "cannot show discard-max"),
    ] {
        let spec = DiskSpec {
            name: "d".into(),
            size: Some(10 << 20),
            options: Options::from_cfgstring(options).unwrap(),
            transport,
            paths: 1,
            ..DiskSpec::default()
        };
        let refusal = spec.validate().expect_err(options).message;
        assert!(refusal.contains(expected), "{options}: {refusal}");
    }
}
