use super::*;

fn spec_of(parameters: &str) -> Result<DiskSpec> {
    let mut spec = DiskSpec {
        name: "d".into(),
        paths: 1,
        ..DiskSpec::default()
    };
    ScsiDebug::parse(parameters)?
        .apply_to(&mut spec)
        .map(|()| spec)
}

#[test]
fn parameters_are_spelled_as_for_the_kernel() {
    let spec = spec_of(
        r#" dev-size-mb=1 dev_size_mb=0x10  removable wp=N inq_vendor="A B" opt_blks=010 delay=0 "#,
    )
    .unwrap();
    let (options, model) = (&spec.options, &spec.options.device);
    assert_eq!((spec.size, model.io_opt), (Some(16 * MIB), Some(4096)));
    assert!(model.removable && !options.read_only && spec.faults.is_empty());
    assert_eq!(options.vendor.as_deref(), Some("A B"));
}

#[test]
fn a_refusal_names_the_parameter() {
    for parameters in [
        "dif=1",
        "dix=1",
        "ptype=1",
        "zbc=aware",
        "zbc=x",
        "scsi_level=2",
        "every_nth=5 opts=32",
        "physblk_exp=15",
        "guard=2",
        "max_queue=0",
        "lbprz=2 lbpu=1",
        "lbpu=1 zbc=managed",
        "write_same_length=0",
        "unmap_max_blocks=0 lbpu=1",
        "unmap_max_desc=0 lbpu=1",
        "dev_size_mb=big",
        "dev_size_mb",
        "size=1",
        "sector_size=520",
        "physblk_exp=16",
        "add_host=17",
        "num_tgts=-1",
        "removable=2",
        "num_parts=1 virtual_gb=4096",
        "vpd_use_hostno=0 add_host=2 per_host_store=1",
    ] {
        let message = spec_of(parameters).err().expect(parameters).message;
        assert!(
            message.contains(parameters.split('=').next().unwrap()),
            "{message}"
        );
    }
}

#[test]
fn any_number_is_taken_or_refused_by_name() {
    let reference = include_str!("../reference/stand-ins.txt");
    let lines: Vec<_> = reference.lines().collect();
    let names: Vec<_> = lines
        .windows(2)
        .filter(|pair| pair[1].starts_with("      ") && !pair[0].starts_with("      "))
        .flat_map(|pair| pair[0].trim().split(", "))
        .collect();
    assert!(names.len() > 60);
    for name in names {
        for rest in [
            "",
            "zbc=managed",
            "sector_size=4096 lbpu=1 opts=2 dev_size_mb=1",
        ] {
            for value in ["0", "1", "2", "65535", "4294967295", "-4294967295"] {
                let refusal = spec_of(&format!("{rest} {name}={value}")).err();
                assert!(
                    refusal
                        .as_ref()
                        .is_none_or(|error| error.message.contains(name)
                            && !error.message.contains("no parameter")),
                    "{rest} {name}={value}: {refusal:?}"
                );
            }
        }
    }
}

#[test]
fn hosts_targets_and_luns_multiply() {
    let spec = spec_of("add_host=2 num_tgts=2 max_luns=3 no_lun_0=1 vpd_use_hostno=0").unwrap();
    let places = spec.places();
    let listed: Vec<_> = places
        .iter()
        .map(|place| {
            (
                place.on_new_host,
                place.target,
                place.lun,
                place.unit.unwrap(),
            )
        })
        .collect();
    assert_eq!(
        listed[..4],
        [
            (true, 1, 1, 1),
            (false, 1, 2, 2),
            (false, 2, 1, 3),
            (false, 2, 2, 4)
        ]
    );
    assert_eq!(listed[..4], listed[4..]);
    assert_eq!(
        Vec::from_iter(places[..4].iter().flat_map(|place| place.shown_serial)),
        [2001, 2002, 3001, 3002]
    );
    assert!(spec_of("max_luns=0").unwrap().places().is_empty());
}

#[test]
fn every_nth_makes_a_rule_for_each_bit() {
    let rules = |parameters| {
        Vec::from_iter(
            spec_of(parameters)
                .unwrap()
                .faults
                .iter()
                .map(Rule::to_string),
        )
    };
    assert_eq!(
        rules("every_nth=5 opts=0x104"),
        ["hang --on any --every 5", "short --on read --every 5"]
    );
    assert_eq!(
        rules("every_nth=-3 opts=0x8000"),
        ["busy --on any --after 2"]
    );
    assert!(rules("opts=4").is_empty());
}
