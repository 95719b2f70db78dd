"""The parts that measure costs: on a machine with TCMU, with the measure that suits each in a guest, or natively."""

from collections.abc import Callable, Iterator

from . import boot, costs, crash, freeing, life, native, power, throttle
from .plan import Cost, Plan
from .rig import Rig

COSTS: dict[str, tuple[Callable[[Rig, Plan], Iterator[Cost]], str]] = {
    "idle": (costs.idle, "wall"),
    "restart": (costs.restart, "wall"),
    "creation": (costs.creation, "wall"),
    "snapshots": (costs.snapshots, "icount"),
    "stalls": (freeing.stalls, "icount"),
    "small-rollback": (freeing.small_rollback, "icount"),
    "growth": (freeing.growth, "icount"),
    "crash": (crash.crash_costs, "icount"),
    "crash-calls": (crash.stopped_call, "icount"),
    "crash-log": (crash.longer_log, "icount"),
    "life": (life.life, "icount"),
    "throttle": (throttle.throttle, "icount"),
    "power-cycle": (power.power_cycle, "icount"),
}
NATIVE: dict[str, Callable[[native.Host, Plan], Iterator[Cost]]] = {
    "server": native.server,
    "trims": native.trims,
    "images": native.images,
    "server-throttle": throttle.server_throttle,
    "boot": boot.boot,
}
