//! What the system bus needs before it lets targetcli see `user:mem`.

pub const BUS_POLICY: &str = include_str!("../../dist/org.kernel.TCMUService1.tcmu-mem.conf");
pub const BUS_POLICY_FILE: &str = "org.kernel.TCMUService1.tcmu-mem.conf";
