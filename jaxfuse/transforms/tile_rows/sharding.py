"""How the rows of a stretch are split over devices."""

from collections.abc import Iterator, Mapping

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var
from jax.sharding import NamedSharding, Sharding

from jaxfuse import _jax
from jaxfuse.analysis.axes import Spread
from jaxfuse.analysis.dimensions import mesh_axes
from jaxfuse.context import Context
from jaxfuse.ir import (
    Graph,
    is_array,
    walk,
)
from jaxfuse.transforms.shards import Split


class StatedShardings:
    """The shardings that the arguments have and the program states. XLA decides the others."""

    def __init__(self, graph: Graph, context: Context) -> None:
        stated: dict[Var, Sharding | None] = dict(zip(graph.invars, context.in_shardings))
        stated |= {var: eqn.params["sharding"] for eqn, var in _constraints(graph.jaxpr)}
        # On explicit axes the types tell too, as they do of a replicated argument that is resharded.
        made = (var for eqn, _ in walk(graph.jaxpr) for var in eqn.outvars if is_array(var))
        self._split = _split_only(stated) or _split_only({var: var.aval.sharding for var in made})

    @property
    def all_replicated(self) -> bool:
        return not self._split

    def split_of(self, spread: Spread, rows: int) -> Split | None:
        """How to split these rows so that no device needs another's, if they are sharded.

        Mesh axes that only split weights split the rows too, since the weights are gathered.
        """
        shardings = [each for each in self._split.values() if isinstance(each, NamedSharding)]
        if len(shardings) < len(self._split) or any(s.mesh != shardings[0].mesh for s in shardings):
            return None
        known = ((self._split[var], axis) for var, axis in spread.axes if var in self._split)
        own = next((axes for sharding, axis in known if (axes := mesh_axes(sharding, axis))), ())
        if not own or len(set(shardings[0].mesh.axis_types)) > 1:
            return None
        used = [
            name for s in shardings for axis in range(len(s.spec)) for name in mesh_axes(s, axis)
        ]
        split = Split(shardings[0].mesh, tuple(dict.fromkeys([*own, *used])))
        return split if rows % split.shards == 0 and rows > split.shards else None


def _split_only(shardings: Mapping[Var, Sharding | None]) -> dict[Var, Sharding]:
    def is_split(sharding: Sharding) -> bool:
        unplaced = isinstance(sharding, NamedSharding) and sharding.mesh.empty
        return not unplaced and not sharding.is_fully_replicated

    return {var: each for var, each in shardings.items() if each and is_split(each)}


def _constraints(jaxpr: ClosedJaxpr) -> Iterator[tuple[JaxprEqn, Var]]:
    for eqn, _ in walk(jaxpr):
        if eqn.primitive.name == "sharding_constraint":
            yield eqn, eqn.outvars[0]


def has_idle_axis(jaxpr: ClosedJaxpr) -> bool:
    """Whether a checked `shard_map` splits no input over one of its axes, as `spmd_axis_name` needs."""
    arrays = filter(is_array, jaxpr.jaxpr.invars)
    used = {axis for var in arrays for axis in _jax.varying_axes(var.aval)}
    mesh = jax.sharding.get_abstract_mesh()
    idle = [axis for axis in mesh.manual_axes if axis not in used and mesh.shape[axis] > 1]
    return _jax.checks_varying_axes() and bool(idle)
