//! A SCSI block device (SPC-4, SBC-3) over any byte-addressed store. A [`Model`] makes it a removable
//! disk, a CD-ROM (MMC) or a zoned disk (ZBC).
//!
//! A [`Unit`] runs one command at a time: it takes the CDB, the initiator's buffer ([`DataIn`] and
//! [`DataOut`]) and a [`Store`], and ends GOOD or with a [`Sense`]. It makes no OS call and knows no
//! transport. A new backstore needs only `read` and `write`:
//!
//! ```
//! use scsi::{Buffer, Config, Identity, Store, StoreError, Unit};
//!
//! struct Ram(Vec<u8>);
//!
//! impl Store for Ram {
//!     fn read(&mut self, offset: u64, buffer: &mut [u8]) -> Result<(), StoreError> {
//!         buffer.copy_from_slice(&self.0[offset as usize..][..buffer.len()]);
//!         Ok(())
//!     }
//!     fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), StoreError> {
//!         self.0[offset as usize..][..data.len()].copy_from_slice(data);
//!         Ok(())
//!     }
//! }
//!
//! let identity = Identity {
//!     vendor: "EXAMPLE".into(),
//!     product: "RAM".into(),
//!     revision: "1".into(),
//!     serial: "0001".into(),
//! };
//! let mut unit = Unit::new(Config::new(1 << 20, 512, identity));
//! let mut ram = Ram(vec![0; 1 << 20]);
//!
//! let write_block_1 = [0x2a, 0, 0, 0, 0, 1, 0, 0, 1, 0];
//! unit.execute(&write_block_1, &mut Buffer::new(&mut [7; 512]), &mut ram).unwrap();
//! assert_eq!(ram.0[512], 7);
//! ```

#![forbid(unsafe_code)]
#![deny(missing_docs)]

mod attention;
mod command;
mod compare;
mod config;
mod data;
mod defects;
mod erase;
mod health;
mod inquiry;
mod limits;
mod log;
mod mmc;
mod mode;
mod model;
mod opcodes;
mod plan;
mod ports;
mod provisioning;
mod removable;
mod report;
mod rw;
mod sense;
mod settings;
mod status;
mod store;
mod unit;
mod xcopy;
mod zones;

pub use attention::Attention;
pub use command::{Access, Kind, access, cdb_len};
pub use config::{Config, Identity};
pub use data::{Buffer, DataIn, DataOut, Pieces};
pub use defects::{Defects, MAX_DEFECTS};
pub use health::{Age, Health, MAX_SELF_TESTS, SelfTest, SelfTestDetail};
pub use limits::{MAX_SIZE, MAX_TRANSFER_BYTES};
pub use model::{DeviceType, Model};
pub use opcodes::{Opcode, opcodes};
pub use plan::{Action, Plan};
pub use ports::PortGroup;
pub use removable::Tray;
pub use sense::Sense;
pub use settings::Settings;
pub use store::{Counters, Extent, Store, StoreError};
pub use unit::Unit;
pub use zones::{Zone, ZoneAction, ZoneCondition};
