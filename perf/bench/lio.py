"""LIO through configfs, with the defaults that targetcli would give but without its start-up time."""

import secrets
import socket
from contextlib import ExitStack
from itertools import count
from pathlib import Path

from .system import Failure, run, succeeds, wait_for

ROOT = Path("/sys/kernel/config/target")


def load() -> None:
    run("modprobe", "-a", "target_core_user", "tcm_loop")
    if not ROOT.exists():
        run("mount", "-t", "configfs", "none", ROOT.parent)


def make_folder(undo: ExitStack, path: Path) -> Path:
    path.mkdir()
    undo.callback(path.rmdir)
    return path


def make_backstore(undo: ExitStack, plugin: str, name: str, control: str) -> Path:
    taken = {path.name.rpartition("_")[2] for path in (ROOT / "core").iterdir()}
    index = next(index for index in count(1000) if str(index) not in taken)
    backstore = make_folder(undo, make_folder(undo, ROOT / "core" / f"{plugin}_{index}") / name)
    (backstore / "control").write_text(control)
    (backstore / "enable").write_text("1")
    (backstore / "wwn/vpd_unit_serial").write_text(secrets.token_hex(16))
    return backstore


def find_backstore(name: str) -> Path | None:
    return next(ROOT.glob(f"core/user_*/{name}"), None)


def add_lun(undo: ExitStack, group: Path, backstore: Path) -> None:
    link = make_folder(undo, group / "lun/lun_0") / "backstore"
    link.symlink_to(backstore)
    undo.callback(link.unlink)


def block_device(what: str, pattern: str) -> Path:
    """Waits for the disk whose folder under /sys matches."""
    device = Path("/dev", wait_for(what, lambda: next(Path("/sys").glob(pattern), None)).name)
    wait_for(what, device.exists)
    return device


def loop_device(group: Path) -> Path:
    address = (group / "address").read_text().strip()
    return block_device("the tcm_loop device", f"class/scsi_device/{address}:0/device/block/*")


def new_wwn() -> str:
    return f"naa.5001405{secrets.token_hex(5)[:9]}"


def attach_loop(undo: ExitStack, backstore: Path) -> Path:
    (ROOT / "loopback").mkdir(exist_ok=True)
    group = make_folder(undo, make_folder(undo, ROOT / "loopback" / new_wwn()) / "tpgt_1")
    (group / "nexus").write_text(new_wwn())
    add_lun(undo, group, backstore)
    return loop_device(group)


def attach_iscsi(undo: ExitStack, backstore: Path | None) -> Path:
    """Exports the backstore on loopback and logs in with open-iscsi."""
    if backstore is None:
        raise Failure("it has no LIO backstore to export over iSCSI")
    run("modprobe", "-a", "iscsi_target_mod", "iscsi_tcp")
    with socket.create_server(("127.0.0.1", 0)) as free:
        portal = f"127.0.0.1:{free.getsockname()[1]}"
    iqn = f"iqn.2003-01.org.linux-iscsi.tcmu-mem-perf:{secrets.token_hex(4)}"
    (ROOT / "iscsi").mkdir(exist_ok=True)
    group = make_folder(undo, make_folder(undo, ROOT / "iscsi" / iqn) / "tpgt_1")
    add_lun(undo, group, backstore)
    make_folder(undo, group / "np" / portal)
    for name, value in ("authentication", "0"), ("generate_node_acls", "1"), ("demo_mode_write_protect", "0"):
        (group / "attrib" / name).write_text(value)
    (group / "enable").write_text("1")
    undo.callback((group / "enable").write_text, "0")

    # Under systemd iscsiadm starts the daemon itself.
    if not Path("/run/systemd/system").exists() and not succeeds("pidof", "iscsid"):
        run("iscsid")
    node = ("iscsiadm", "--mode", "node", "--targetname", iqn, "--portal", portal)
    run(*node, "--op", "new")
    undo.callback(run, *node, "--op", "delete")
    run(*node, "--login")
    undo.callback(run, *node, "--logout")
    names = Path("/sys/class/iscsi_session").glob("*/targetname")
    session = next(name.parent.name for name in names if name.read_text().strip() == iqn)
    return block_device("the iSCSI device", f"class/iscsi_session/{session}/device/target*/*/block/*")


def remove_loop(wwn: str) -> None:
    """Removes a tcm_loop target that targetcli made."""
    group = ROOT / "loopback" / wwn / "tpgt_1"
    for path in (group / "lun/lun_0").iterdir():
        if path.is_symlink():
            path.unlink()
    for folder in group / "lun/lun_0", group, group.parent:
        folder.rmdir()
