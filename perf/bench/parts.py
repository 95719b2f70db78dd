"""The parts that measure costs on a machine with TCMU, each with the measure that suits it in a guest."""

from collections.abc import Callable, Iterator

from . import costs, crash, freeing, life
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
    "life": (life.life, "icount"),
}
