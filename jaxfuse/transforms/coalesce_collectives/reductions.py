"""Which equations reduce over mesh axes, and how much they send."""

import math
from collections.abc import Hashable

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfuse import _jax
from jaxfuse.analysis.purity import axes_of
from jaxfuse.arguments import format_bytes
from jaxfuse.ir import nbytes, walk

SCATTER = "reduce_scatter"
SUMS = frozenset({"psum", "psum_invariant", "unreduced_psum", SCATTER})
_REDUCTIONS = SUMS | {"pmax", "pmin"}
NOT_PLAIN = "it has XLA metadata, an unreduced type or a memory space of its own"


def groups_of(eqn: JaxprEqn) -> tuple[tuple[int, ...], ...] | None:
    groups = eqn.params.get("axis_index_groups")
    return None if groups is None else tuple(map(tuple, groups))


def is_reduction(eqn: JaxprEqn) -> bool:
    """Whether the equation reduces over several devices. The axis of a `vmap` has none."""
    if eqn.primitive.name not in _REDUCTIONS:
        return False
    with eqn.ctx.manager:
        mesh, axes = jax.sharding.get_abstract_mesh(), axes_of(eqn)
    return set(axes) <= set(mesh.manual_axes) and math.prod(mesh.shape[a] for a in axes) > 1


def kind_of(eqn: JaxprEqn) -> Hashable:
    """Equal for reductions that do the same among the same devices, to values of one type."""
    aval = eqn.invars[0].aval
    return eqn.primitive.name, axes_of(eqn), groups_of(eqn), aval.dtype, _jax.varying_axes(aval)


def layout_of(eqn: JaxprEqn) -> Hashable:
    """Which part of the sum each device gets."""
    return eqn.params.get("scatter_dimension"), eqn.params.get("tiled")


def traffic(jaxpr: ClosedJaxpr) -> str:
    """The reductions of one call on one device. A `while` counts one trip, a `cond` each branch."""
    found = [(scope.trips, nbytes(e.invars[0])) for e, scope in walk(jaxpr) if is_reduction(e)]
    count, sent = sum(trips for trips, _ in found), sum(trips * each for trips, each in found)
    return f"{count:,} ({format_bytes(sent)})"
