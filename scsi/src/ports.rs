//! Target port groups, for implicit asymmetric logical unit access (ALUA).

use crate::Unit;
use crate::command::Command;
use crate::data::{counted, framed};

/// A target port group. The unit only reports its state: whoever knows a command's port enforces it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortGroup {
    /// 0 stands for all ports together, and lists none. Any other group has one port, of the same number.
    pub id: u16,
    /// The asymmetric access state: 0 optimized, 1 non-optimized, 2 standby, 3 unavailable, 15 transitioning.
    pub state: u8,
    /// Whether the state has ever been changed.
    pub altered: bool,
}

impl PortGroup {
    /// A group in a state.
    pub fn new(id: u16, state: u8, altered: bool) -> PortGroup {
        PortGroup { id, state, altered }
    }

    fn descriptor(&self) -> Vec<u8> {
        /// T_SUP, U_SUP, S_SUP, AN_SUP and AO_SUP.
        const EVERY_STATE: u8 = 0x8f;
        const AO_SUP: u8 = 0x01;
        const ALTERED_IMPLICITLY: u8 = 0x02;

        let has_port = self.id != 0;
        let supported = if has_port || self.altered {
            EVERY_STATE
        } else {
            AO_SUP
        };
        let status = if self.altered { ALTERED_IMPLICITLY } else { 0 };
        let [high, low] = self.id.to_be_bytes();
        let mut bytes = vec![
            self.state & 0x0f,
            supported,
            high,
            low,
            0,
            status,
            0,
            has_port.into(),
        ];
        if has_port {
            bytes.extend([0, 0, high, low]);
        }
        bytes
    }
}

#[derive(Debug)]
pub(crate) struct Ports {
    own: u16,
    groups: Vec<PortGroup>,
}

impl Default for Ports {
    fn default() -> Ports {
        Ports {
            own: 0,
            groups: vec![PortGroup::default()],
        }
    }
}

impl Ports {
    /// Those of the device identification page that name the port and its group.
    pub fn designators(&self) -> Vec<u8> {
        const RELATIVE_PORT: u8 = 0x14;
        const PORT_GROUP: u8 = 0x15;

        let kinds = (self.own != 0)
            .then_some(RELATIVE_PORT)
            .into_iter()
            .chain([PORT_GROUP]);
        kinds
            .flat_map(|kind| framed([0x01, kind], &u32::from(self.own).to_be_bytes()))
            .collect()
    }

    /// REPORT TARGET PORT GROUPS.
    pub fn report(&self, command: &Command) -> Vec<u8> {
        const EXTENDED_FORMAT: u8 = 0x20;

        let mut reply = Vec::new();
        if command.cdb[1] & EXTENDED_FORMAT != 0 {
            reply.extend([0x10, 0, 0, 0]);
        }
        reply.extend(self.groups.iter().flat_map(PortGroup::descriptor));
        counted(&reply)
    }
}

impl Unit {
    /// Tells the unit of all groups, and which of them its own commands come through. Until then it has
    /// group 0 alone, active and optimized.
    pub fn set_port_groups(&mut self, own: u16, groups: Vec<PortGroup>) {
        self.config.ports = Ports { own, groups };
    }
}
