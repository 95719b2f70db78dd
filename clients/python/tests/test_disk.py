import os
import subprocess
import sys
import time

import pytest
import tcmu_mem


def write(disk, name, sync=True):
    (disk.mount / name).write_text(name)
    if sync:
        subprocess.run(["sync", "--file-system", disk.mount], check=True)


def names(disk):
    return {file.name for file in disk.mount.iterdir() if file.is_file() and file.read_text() == file.name}


@pytest.mark.parametrize("via", ["loop", "ublk"])
def test_a_folder_keeps_what_is_synced(disk_factory, via):
    disk = disk_factory("64M", fs="ext4", via=via)
    write(disk, "kept")
    disk.snapshot("s")
    write(disk, "lost", sync=False)
    with open(disk.mount / "kept"), pytest.raises(tcmu_mem.Error) as refusal:
        disk.power_cycle(kill=True)
    assert refusal.value.kind == "in-use"
    disk.power_cycle()
    assert names(disk) == {"kept"}
    with disk.clone("s") as clone:
        write(clone, "other")
        tcmu_mem.power_cycle(disk, clone, keep="random", seed=1)
        assert (names(disk), names(clone)) == ({"kept"}, {"kept", "other"})
    assert not clone.mount.exists()


def test_faults_and_statistics(disk_factory):
    disk = disk_factory("64M", rotational=True)
    rule = disk.add_fault("bad-sector", lba=50000)
    with open(disk.path, "rb") as device:
        with pytest.raises(OSError):
            os.pread(device.fileno(), 512, 50000 * 512)
        assert [(fault["id"], fault["hits"] > 0) for fault in disk.faults()] == [(rule, True)]
        disk.clear_faults()
        assert os.pread(device.fileno(), 512, 50000 * 512) == bytes(512)
    assert disk.stats()["errors"] > 0 and disk.info()["rotational"]


def test_a_disk_that_cannot_be_made_names_the_cause():
    with pytest.raises(tcmu_mem.Error, match="not a size") as refusal:
        tcmu_mem.Disk("large")
    assert refusal.value.kind == "invalid"


def test_a_killed_process_leaves_nothing():
    script = (
        "import os, tcmu_mem; d = tcmu_mem.Disk('64M', fs='ext4'); print(d.mount, flush=True); os.kill(os.getpid(), 9)"
    )
    killed = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True)
    assert killed.returncode == -9 and killed.stdout.startswith("/")
    deadline = time.monotonic() + 120
    while os.path.exists(killed.stdout.strip()):
        assert time.monotonic() < deadline
        time.sleep(0.5)


def test_crash_returns_its_failures():
    assert tcmu_mem.crash(run="echo data >$MNT/file", check="[ ! -e $MNT/file ] || [ -s $MNT/file ]", states=10)
    with pytest.raises(tcmu_mem.Error):
        tcmu_mem.crash(run="false", check="true")
