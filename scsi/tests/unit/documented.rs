//! The manual's list of commands is the opcode table.

use std::collections::BTreeSet;

#[test]
fn the_manual_lists_every_command_and_no_other() {
    let manual = include_str!("../../../docs/scsi.md");
    let section = manual
        .split("\n## ")
        .find(|section| section.starts_with("Commands\n"))
        .unwrap();
    let mut documented = BTreeSet::new();
    for row in section
        .lines()
        .filter(|line| line.starts_with("| ") && line.contains('`'))
    {
        let cells: Vec<&str> = row.split('|').map(str::trim).collect();
        let codes = cells[2].split('`').skip(1).step_by(2);
        documented.extend(codes.map(|code| (cells[1], code.to_owned())));
    }
    let table = scsi::opcodes().iter().map(|opcode| {
        let family = opcode.name().split(['(', ':']).next().unwrap();
        let action = opcode
            .service_action()
            .map_or(String::new(), |action| format!("/{action:02X}"));
        (family, format!("{:02X}{action}", opcode.code()))
    });
    assert_eq!(documented, table.collect());
}
