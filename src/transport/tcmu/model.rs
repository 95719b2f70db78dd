//! A disk's options, as the SCSI unit takes them.

use scsi::{DeviceType, Model};

use crate::api::Discard;
use crate::engine::Config;

pub fn model_of(config: &Config) -> Model {
    let (options, mut model) = (&config.options.device, Model::default());
    // The options have been checked against the width of each field.
    let blocks = |bytes: u64| (bytes / u64::from(config.block_size)) as u32;
    model.device_type = match options.zoned {
        Some(_) => DeviceType::Zoned {
            max_open: options.max_open_zones(),
        },
        None if options.is_cdrom() => DeviceType::Cdrom,
        None => DeviceType::Disk,
    };
    (model.removable, model.smart) = (options.removable, true);
    model.zone_capacity_and_size_blocks = (options.short_zone_capacity().zip(options.zoned))
        .map(|(capacity, size)| (blocks(capacity).into(), blocks(size).into()));
    model.ignores_eject = options.ignore_eject;
    model.lowest_aligned = options.lowest_aligned.unwrap_or(0) as u16;
    model.least_transfer_blocks = options.io_min.map(|size| blocks(size) as u16);
    model.optimal_transfer_blocks = options.io_opt.map(blocks);
    model.unlimited_transfer = options.max_transfer == Some(0);
    Discard {
        unmap: model.unmap,
        write_same_16: model.write_same_16,
        write_same_10: model.write_same_10,
    } = options.discard_commands();
    model.unmapped_zeros = options.discard_zeroes.unwrap_or(true);
    model.unmap_granularity_blocks = options.discard_granularity.map(blocks);
    model.unmap_alignment_blocks = options.discard_alignment.map_or(0, blocks);
    model.max_unmap_blocks = options.discard_max.map(blocks);
    // Without UNMAP, the limit of WRITE SAME is the only one that a discard has.
    let discard_max = options.discard_max.filter(|_| !model.unmap);
    model.max_write_same_blocks = options.write_same_max.or(discard_max).map(blocks);
    model
}
