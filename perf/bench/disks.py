"""How each kind of subject makes a disk. Every maker leaves its clean-up on `undo`."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from pathlib import Path

from . import fio, lio
from .rig import Disk, Rig
from .system import MIB, Failure, run, stop, succeeds, wait_for

Maker = Callable[[Rig, ExitStack, int], Disk]

# What targetcli-scripts/create-backstore sets.
OUR_SETTINGS = "hw_max_sectors=2048,data_pages_per_blk=32,cmd_ring_size_mb=1,nl_reply_supported=-1"


def ours(*flags: str, after: str = "") -> Maker:
    def make(rig: Rig, undo: ExitStack, size: int) -> Disk:
        disk = rig.create(undo, size, *flags)
        if after:
            assert rig.process
            run("sh", "-ec", after, env=os.environ | {"DISK": str(disk.device), "DAEMON_PID": str(rig.process.pid)})
        return disk

    return make


def with_a_rule(*flags: str) -> Maker:
    """The disk is longer than the job needs, and has a bad sector past the job's end."""
    return lambda rig, undo, size: rig.create(undo, size + MIB, *flags, "--fault", f"bad-sector --lba {size // 512}")


def tune(device: Path, **settings: str) -> None:
    queue = Path("/sys/block", device.name, "queue")
    # The folder appears a moment after the device.
    wait_for(f"the queue of {device}", (queue / "wbt_lat_usec").exists)
    for name, value in {"wbt_lat_usec": "0", **settings}.items():
        (queue / name).write_text(value)


def tuned(maker: Maker, **settings: str) -> Maker:
    """A peer with the block-layer settings that `tcmu-mem create` gives the same kind of device."""

    def make(rig: Rig, undo: ExitStack, size: int) -> Disk:
        disk = maker(rig, undo, size)
        tune(disk.device, **settings)
        return disk

    return make


def eighth_clone(rig: Rig, undo: ExitStack, size: int) -> Disk:
    """Each generation rewrites scattered blocks, so the last one's data comes from all of them."""
    disk = rig.create(undo, size)
    fio.fill([rig.private_node(disk.device)])
    for generation in range(8):
        with open(rig.private_node(disk.device), "r+b", buffering=0) as device:
            for offset in range(generation * 4096, size, MIB):
                os.pwrite(device.fileno(), os.urandom(4096), offset)
            os.fsync(device.fileno())
        disk = rig.clone(undo, disk)
    return disk


def user_backstore(rig: Rig, undo: ExitStack, handler: str, control: str) -> Disk:
    backstore = lio.make_backstore(undo, "user", rig.new_name(), control)
    rig.await_handler(handler, backstore)
    device = lio.attach_loop(undo, backstore)
    if OUR_SETTINGS in control:
        tune(device)
    return Disk(device, backstore)


def tcmu_runner(settings: str = "") -> Maker:
    """The packaged tcmu-runner has no file handler, and its qcow handler serves raw files."""

    def make(rig: Rig, undo: ExitStack, size: int) -> Disk:
        control = f"dev_config=qcow/{rig.new_file(undo, size)},dev_size={size},{settings}"
        return user_backstore(rig, undo, "tcmu-runner", control)

    return make


def null_handler(rig: Rig, undo: ExitStack, size: int) -> Disk:
    return user_backstore(rig, undo, "null-handler", f"dev_config=null/x,dev_size={size},{OUR_SETTINGS}")


def lio_ramdisk(rig: Rig, undo: ExitStack, size: int) -> Disk:
    backstore = lio.make_backstore(undo, "rd_mcp", rig.new_name(), f"rd_pages={size // os.sysconf('SC_PAGESIZE')}")
    return Disk(lio.attach_loop(undo, backstore), backstore)


def lio_fileio(rig: Rig, undo: ExitStack, size: int) -> Disk:
    control = f"fd_dev_name={rig.new_file(undo, size)},fd_dev_size={size},fd_buffered_io=1"
    backstore = lio.make_backstore(undo, "fileio", rig.new_name(), control)
    return Disk(lio.attach_loop(undo, backstore), backstore)


def loop(rig: Rig, undo: ExitStack, size: int) -> Disk:
    run("modprobe", "loop")
    device = run("losetup", "--find", "--show", rig.new_file(undo, size))
    undo.callback(run, "losetup", "--detach", device)
    return Disk(Path(device))


def unload(module: str) -> None:
    """udev may have the device open for a moment."""
    wait_for(f"{module} to be free", lambda: succeeds("modprobe", "--remove", module))


def scsi_debug(rig: Rig, undo: ExitStack, size: int) -> Disk:
    if Path("/sys/module/scsi_debug").exists():
        raise Failure("scsi_debug is loaded already, and all of its disks share one size")
    # Its default is to hold each command for a timer tick, which would be no contest.
    run("modprobe", "scsi_debug", f"dev_size_mb={size // MIB}", "delay=0")
    undo.callback(unload, "scsi_debug")
    return Disk(lio.block_device("scsi_debug", "bus/pseudo/drivers/scsi_debug/adapter*/host*/target*/*/block/*"))


def brd(rig: Rig, undo: ExitStack, size: int) -> Disk:
    if Path("/sys/module/brd").exists():
        raise Failure("brd is loaded already, and all of its disks share one size")
    run("modprobe", "brd", "rd_nr=1", f"rd_size={size // 1024}")
    undo.callback(unload, "brd")
    return Disk(lio.block_device("brd", "block/ram0"))


def libublk(rig: Rig, undo: ExitStack, size: int) -> Disk:
    run("modprobe", "ublk_drv")
    number = next(number for number in count() if not Path(f"/dev/ublkc{number}").exists())
    run("libublk-ramdisk", "add", str(number), str(size // MIB))
    undo.callback(run, "libublk-ramdisk", "del", str(number))
    return Disk(lio.block_device("libublk's device", f"block/ublkb{number}"))


def nbdkit(sockets: int) -> Maker:
    def make(rig: Rig, undo: ExitStack, size: int) -> Disk:
        run("modprobe", "nbd")
        socket, ready = rig.scratch / rig.new_name(), rig.scratch / rig.new_name()
        undo.callback(stop, rig.spawn("nbdkit", "--foreground", "-U", socket, "-P", ready, "memory", str(size)))
        wait_for("nbdkit", ready.exists)
        free = (path for path in sorted(Path("/sys/block").glob("nbd*"), reverse=True) if not (path / "pid").exists())
        device = Path("/dev", next(free).name)
        run("nbd-client", "-unix", socket, device, "-connections", str(sockets))
        undo.callback(run, "nbd-client", "-d", device)
        return Disk(device)

    return make
