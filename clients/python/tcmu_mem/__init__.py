"""Disks in RAM that fail and lose power on demand, for tests.

    with tcmu_mem.Disk(size="1G", fs="ext4") as disk:
        write_and_commit(disk.mount)
        disk.power_cycle()

Keywords are the flags of the `tcmu-mem` command, with `_` for `-`, and `from_` and `for_` for `--from` and `--for`.
"""

from ._command import Error
from ._crash import Failure, crash
from ._disk import Disk, power_cycle

__all__ = ["Disk", "Error", "Failure", "crash", "power_cycle"]
