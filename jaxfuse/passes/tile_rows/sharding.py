"""Rows that are split over devices: each device tiles its own, inside a `shard_map`."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, jaxpr_as_fun
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxfuse import _jax
from jaxfuse._jax import AxisName
from jaxfuse.analysis.dimensions import mesh_axes
from jaxfuse.analysis.rows import Spread
from jaxfuse.analysis.stretches import Stretch
from jaxfuse.context import Context
from jaxfuse.ir import (
    Graph,
    holds,
    inline_calls,
    is_array,
    walk,
)
from jaxfuse.ir.flows import Part, Partial
from jaxfuse.transforms.splicing import FlatFunction
from jaxfuse.transforms.tiles import Tile, inputs_of, restated

# These name the whole mesh, in their parameters or in bodies that can't be traced again for a shard.
_NAME_THE_MESH = frozenset(
    ["custom_linear_solve", "custom_partitioning", "device_put", "jit", "shard_map", "while"]
)


@dataclasses.dataclass(frozen=True)
class Split:
    """The mesh axes that the rows are split over, the major one first."""

    mesh: Mesh | AbstractMesh
    axes: tuple[AxisName, ...]

    @property
    def shards(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)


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


def runs_in_shard(stretch: Stretch) -> bool:
    return not any(holds(stretch.graph.eqns[index], _NAME_THE_MESH) for index in stretch.flows)


def _constraints(jaxpr: ClosedJaxpr) -> Iterator[tuple[JaxprEqn, Var]]:
    for eqn, _ in walk(jaxpr):
        if eqn.primitive.name == "sharding_constraint":
            yield eqn, eqn.outvars[0]


_COMBINE_SHARDS: dict[Partial, Callable[..., Any]] = {
    Partial.SUM: lax.reduce_sum,
    Partial.MAX: lax.reduce_max,
    Partial.MIN: lax.reduce_min,
    Partial.ALL: lax.reduce_and,
    Partial.ANY: lax.reduce_or,
}


def shard_by_shard(
    stretch: Stretch, split: Split, rewrite: Callable[[ClosedJaxpr], ClosedJaxpr]
) -> FlatFunction:
    """The stretch on each device's own rows, after `rewrite`. Collectives come before and after."""
    parts = [stretch.parts[var] for var in stretch.outputs]
    size = stretch.rows // split.shards

    def spec(part: Part) -> PartitionSpec:
        axis = 0 if isinstance(part, Partial) else part  # Shares are stacked, one for each shard.
        return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, split.axes)

    def run_shard(start: Any, *operands: Any) -> list[Any]:
        return list(Tile(stretch.rows, size, start, is_shard=True).run(stretch, operands))

    def local(*operands: Any) -> list[Any]:
        args = (lax.axis_index(split.axes) * size, *operands)
        shard = inline_calls(_jax.trace(run_shard, [jax.typeof(arg) for arg in args]))
        results = jaxpr_as_fun(rewrite(shard))(*args)
        return [r[None] if isinstance(part, Partial) else r for r, part in zip(results, parts)]

    def sharded(*args: Any) -> list[Any]:
        whole = dict(zip(inputs_of(stretch), args))
        in_specs = tuple(spec(axis) for _, axis in stretch.inputs)
        operands = [whole[var] for var, _ in stretch.inputs]
        if AxisType.Explicit in split.mesh.axis_types:
            places = [NamedSharding(split.mesh.abstract_mesh, each) for each in in_specs]
            operands = jax.sharding.reshard(operands, places)
        results = jax.shard_map(
            local,
            mesh=split.mesh,
            in_specs=in_specs,
            out_specs=[spec(part) for part in parts],
            check_vma=False,
        )(*operands)
        return [
            _COMBINE_SHARDS[part](result, (0,)).astype(var.aval.dtype)
            if isinstance(part, Partial)
            else restated(stretch.graph, var, result)
            for result, part, var in zip(results, parts, stretch.outputs)
        ]

    return sharded
