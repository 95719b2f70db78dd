"""How near a throttle comes to what it is asked for, as fio measures it."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from . import fio, lio, native
from .costs import cost, cpu_nanoseconds
from .disks import unload
from .plan import Cost, Plan
from .rig import Daemon, Rig
from .system import MIB, Failure, run, succeeds, wait_for

SIZE = 64 * MIB
SECONDS = 2
RATE = 20 * MIB
LARGE = fio.Job("64K", "", "--rw=read --bs=64k --iodepth=8", size=SIZE)
SMALL = [fio.Job(f"depth {depth}", "", f"--rw=randread --bs=4k --iodepth={depth}", size=SIZE) for depth in (1, 32)]
SPREAD = fio.Job("latency", "", "--rw=randread --bs=4k --iodepth=4", size=SIZE)
# The name, the throttle, the job, and the IOPS that it should give.
RATES = [
    *((f"1000 IOPS, {job.name}", "--iops=1000", job, 1000) for job in SMALL),
    ("20 MiB/s", f"--bandwidth={RATE}", LARGE, RATE / 65536),
]


def share(plan: Plan, name: str, found: float, asked: float, margin: float | None) -> Cost:
    bounds = (1 + margin, 1 - margin) if margin else ()
    return cost(plan, name, "x", [found / asked], *bounds)


def null_blk(rig: Rig, undo: ExitStack) -> Path:
    if Path("/sys/module/null_blk").exists():
        raise Failure("null_blk is loaded already")
    run("modprobe", "null_blk", "nr_devices=1", "gb=1", f"mbps={RATE // MIB}")
    undo.callback(unload, "null_blk")
    return rig.private_node(lio.block_device("null_blk", "block/nullb0"))


def throttle(rig: Rig, plan: Plan) -> Iterator[Cost]:
    rig.use_daemon(Daemon())
    assert rig.process
    for via in "loop", "ublk", "nbd":
        with ExitStack() as undo:
            disk = rig.create(undo, SIZE, "--via", via)
            name, device = str(disk.name), rig.private_node(disk.device)
            for label, flag, job, asked in RATES:
                rig.tcmu_mem("throttle", name, "--off", flag)
                yield share(plan, f"{label}: {via}", fio.measure(job, [device], SECONDS)["iops"], asked, 0.03)
            rig.tcmu_mem("throttle", name, "--off", "--latency=2ms:10ms")
            found = fio.measure(SPREAD, [device], 2 * SECONDS)
            yield share(plan, f"a median of 2 ms: {via}", found["p50_us"], 2000, 0.1)
            yield share(plan, f"a 99th percentile of 10 ms: {via}", found["p99_us"], 10000, 0.1)

            rig.tcmu_mem("throttle", name, "--latency=4s")
            reader = rig.spawn("dd", f"if={device}", "of=/dev/null", "count=1", "iflag=direct", "status=none")
            time.sleep(1)
            used = cpu_nanoseconds(rig.process.pid)
            time.sleep(2)
            used = cpu_nanoseconds(rig.process.pid) - used
            if reader.poll() is not None or reader.wait():
                raise Failure("the read has not waited, or has failed")
            rig.tcmu_mem("throttle", name, "--off")
            yield cost(plan, f"daemon's CPU while a read waits: {via}", "µs a second", [used / 2000], 0)
    with ExitStack() as undo:
        iops = fio.measure(LARGE, [null_blk(rig, undo)], SECONDS)["iops"]
        yield share(plan, "20 MiB/s: null_blk's mbps", iops, RATE / 65536, None)


def rate_of(address: str, job: fio.Job) -> float:
    words = ["--name=job", "--ioengine=nbd", f"--uri={address}", f"--size={SIZE}", *job.options.split()]
    printed = run("fio", *words, "--time_based", f"--runtime={2 * SECONDS}", "--output-format=json")
    return float(json.loads(printed[printed.index("{") :])["jobs"][0]["read"]["iops"])


def server_throttle(host: native.Host, plan: Plan) -> Iterator[Cost]:
    for label, flag, job, asked in RATES:
        with ExitStack() as undo:
            host.start_daemon(undo)
            socket = host.new_path(undo)
            host.create(undo, "--size", str(SIZE), "--via", "nbd", "--listen", socket, flag)
            yield share(plan, f"{label}: NBD server", rate_of(f"nbd+unix:///?socket={socket}", job), asked, 0.03)
    with ExitStack() as undo:
        socket = host.new_path(undo)
        address = f"nbd+unix:///?socket={socket}"
        host.spawn(undo, "nbdkit", "-f", "--unix", socket, "--filter=rate", "memory", str(SIZE), f"rate={8 * RATE}")
        wait_for("nbdkit", lambda: succeeds("nbdinfo", "--size", address))
        yield share(plan, "20 MiB/s: nbdkit's rate filter", rate_of(address, LARGE), RATE / 65536, None)
