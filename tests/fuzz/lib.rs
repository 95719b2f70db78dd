//! What several targets use.

pub use tcmu_mem::{api, engine, host, transport};

use engine::Disk;
use transport::nbd::testing::{Terms, Transmission, command, request};

/// Reads, writes, discards and flushes at both ends of a disk, whatever comes of it.
pub fn exercise(disk: &Disk) {
    let mut input = request(0, command::FLUSH, 0, 0);
    for offset in [0, disk.config().size.saturating_sub(8192)] {
        input.extend(request(0, command::READ, offset, 8192));
        input.extend(request(command::FUA, command::WRITE, offset + 512, 4096));
        input.extend([1; 4096]);
        input.extend(request(0, command::TRIM, offset, 5000));
    }
    let (used, _) = Transmission::new(Terms::default()).run_batch(&mut disk.enter(), &input, 100);
    assert_eq!(used, input.len());
    disk.report_faults();
    disk.report_snapshots();
}

/// One of a few rules. Parsing one for each input would take most of the time.
pub fn rule(which: u8) -> api::Rule {
    static RULES: std::sync::LazyLock<Vec<api::Rule>> = std::sync::LazyLock::new(|| {
        let texts = [
            "bad-sector --lba 3-9",
            "corrupt --on any --lba 1-20 --chance 0.5",
            "bad-sector --on write --lba 12 --count 2",
            "error --sense 01/18/00",
            "error --on write --after 1 --count 1",
            "corrupt --on any",
            "lost-write --lba 5",
            "hang --chance 0.5",
            "busy --count 2",
        ];
        texts.map(|text| api::Rule::parse(text).unwrap()).into()
    });
    RULES[usize::from(which) % RULES.len()].clone()
}
