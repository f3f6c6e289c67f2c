"""Whether skipping some equations pays for a `cond`."""

from collections.abc import Iterable

from jax.extend.core import JaxprEqn, Var

from jaxfuse.graph import bodies, flops, primitives, size
from jaxfuse.passes.select_to_cond.legality import Obstacle

# In flops. A GPU waits while the predicate goes to the host, for about as long as an H100
# needs for this many. That is an estimate: `python -m benchmarks gpu` measures it.
_COST_OF_COND = {"cpu": 2**18}
_COST_OF_COND_ON_ACCELERATOR = 2**33
_COST_OF_RESULT_ELEMENT = 4
_COST_OF_COPIED_ELEMENT = 8
_ASSUMED_WHILE_TRIPS = 16

_FACTORIZATIONS = primitives.FACTORIZATIONS | {"custom_linear_solve", "ragged_dot_general"}


def unfused_work(eqn: JaxprEqn) -> int:
    """Roughly the flops of an equation, or 0 if XLA would fuse it with its neighbours."""
    name = eqn.primitive.name
    if name in primitives.CONTRACTIONS:
        return flops(eqn)
    if inner := [sum(map(unfused_work, body.eqns)) for body in bodies(eqn)]:
        if name == "scan":
            return max(flops(eqn), inner[0] * eqn.params["length"])
        if name == "while":
            return max(flops(eqn), sum(inner)) * _ASSUMED_WHILE_TRIPS
        return max(inner)
    if name in _FACTORIZATIONS:
        largest = max(eqn.invars, key=size)
        return size(largest) * min(largest.aval.shape[-2:], default=1)
    if name in ("fft", "sort", "top_k"):
        return _COST_OF_COPIED_ELEMENT * size(eqn.invars[0]) * size(eqn.invars[0]).bit_length()
    if name == "dynamic_update_slice" or name.startswith("scatter"):
        # A select needs both the old array and the new one, so the update can't be in place.
        return _COST_OF_COPIED_ELEMENT * size(eqn.outvars[0])
    return 0


def why_unprofitable(work: int, results: Iterable[Var], platform: str) -> Obstacle | None:
    """Why a `cond` that can skip `work`, and must write out `results`, doesn't pay."""
    if not work:
        return Obstacle.ELEMENTWISE
    fixed = _COST_OF_COND.get(platform, _COST_OF_COND_ON_ACCELERATOR)
    cost = fixed + _COST_OF_RESULT_ELEMENT * sum(map(size, results))
    return Obstacle.CHEAP if work < cost else None
