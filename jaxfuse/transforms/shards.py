"""Running a loop on each device's own rows, inside a `shard_map`."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Var, jaxpr_as_fun
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxfuse import _jax
from jaxfuse._jax import AxisName
from jaxfuse.analysis.shardings import Shardings, Spec, partitions_of, spec_of, without
from jaxfuse.analysis.tile_loops import TileLoop
from jaxfuse.ir import holds, inline_calls
from jaxfuse.ir.axis_rules import Part, Partial
from jaxfuse.transforms.splicing import FlatFunction
from jaxfuse.transforms.tile_loop import in_tiles_of_a_shard
from jaxfuse.transforms.tiles import restated

# These name the whole mesh, in their parameters or in bodies that can't be traced again for a shard.
_NAME_THE_MESH = frozenset(
    [
        "custom_linear_solve",
        "custom_partitioning",
        "device_put",
        "jit",
        "pallas_call",
        "shard_map",
        "while",
    ]
)
COMBINE_SHARDS: dict[Partial, Callable[..., Any]] = {
    Partial.SUM: lax.reduce_sum,
    Partial.MAX: lax.reduce_max,
    Partial.MIN: lax.reduce_min,
    Partial.ALL: lax.reduce_and,
    Partial.ANY: lax.reduce_or,
}


@dataclasses.dataclass(frozen=True)
class Split:
    """The mesh axes that the rows are split over, the major one first.

    Attributes:
        others: Those that stay as they are, automatic or explicit. The rest become manual too.
        casts: How the values lie that are cast and then gathered.
    """

    mesh: Mesh | AbstractMesh
    axes: tuple[AxisName, ...]
    others: frozenset[AxisName] = frozenset()
    casts: Mapping[Var, Spec] = dataclasses.field(default_factory=dict, hash=False)

    @classmethod
    def beside_others(cls, mesh: Mesh | AbstractMesh, axes: tuple[AxisName, ...]) -> "Split":
        return cls(mesh, axes, frozenset(name for name, n in mesh.shape.items() if n > 1) - {*axes})

    @property
    def shards(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @property
    def manual(self) -> frozenset[AxisName]:
        outer = jax.sharding.get_abstract_mesh().manual_axes
        return frozenset(self.mesh_here.axis_names) - self.others - {*outer}

    @property
    def mesh_here(self) -> Mesh | AbstractMesh:
        return outer if (outer := jax.sharding.get_abstract_mesh()).manual_axes else self.mesh

    def casting_first(self, loops: Iterable[TileLoop], shardings: Shardings) -> "Split":
        """XLA would otherwise gather a weight in its wide type, and cast all of it on each device."""
        made = (
            (var, loop.graph.maker(var)) for loop in loops for var, at in loop.inputs if at is None
        )
        casts = (var for var, eqn in made if eqn and eqn.primitive.name == "convert_element_type")
        return dataclasses.replace(
            self, casts={var: shardings[var] for var in casts if shardings[var]}
        )

    def held(self, var: Var, value: Any) -> Any:
        if var not in self.casts or not self.mesh_here.abstract_mesh.are_all_axes_auto:
            return value
        sharding = NamedSharding(self.mesh_here, partitions_of(self.casts[var]))
        return lax.with_sharding_constraint(value, sharding)

    def spec(self, part: Part) -> PartitionSpec:
        axis = 0 if isinstance(part, Partial) else part  # Shares are stacked, one for each shard.
        return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, self.axes or None)

    def placed(self, value: Any, axis: int | None) -> Any:
        """On explicit axes, a value must lie as the `shard_map` wants it."""
        types = dict(zip((mesh := self.mesh_here).axis_names, mesh.axis_types))
        if all(types[name] is not AxisType.Explicit for name in self.manual):
            return value
        aval = jax.typeof(value)
        wanted = list(without(spec_of(aval.sharding.spec, aval.ndim), self.manual))
        if axis is not None:
            wanted[axis] = tuple(name for name in self.axes if types[name] is AxisType.Explicit)
        return jax.sharding.reshard(
            value, NamedSharding(mesh.abstract_mesh, partitions_of((*wanted,)))
        )


def runs_in_shard(loop: TileLoop) -> bool:
    return not any(holds(loop.graph.eqns[index], _NAME_THE_MESH) for index in loop.rules)


def shard_by_shard(
    loop: TileLoop,
    split: Split,
    tiles: int = 1,
    rewrite: Callable[[ClosedJaxpr], ClosedJaxpr] = lambda shard: shard,
    combines: bool = True,
) -> FlatFunction:
    """The loop on each device's own rows, in `tiles`. Collectives come before and after.

    `rewrite` gets a jaxpr whose inputs are the shard's first row and its part of the loop's.
    Unless it `combines` them, shares come out stacked.
    """
    parts = list(loop.outputs.values())
    size = loop.rows // split.shards

    def travelling(share: Any, var: Var) -> Any:
        """A share travels in the type of the whole, as under `jit`, unless a body rounded later."""
        is_from_body = loop.rules[loop.graph.producer[var]].inner
        return share if is_from_body else share.astype(var.aval.dtype)

    def local(starts: Any, *operands: Any) -> list[Any]:
        args, run_shard = (starts[0], *operands), partial(in_tiles_of_a_shard, loop, size, tiles)
        shard = inline_calls(_jax.trace(run_shard, [jax.typeof(arg) for arg in args]))
        results = zip(jaxpr_as_fun(rewrite(shard))(*args), parts, loop.outputs)
        return [
            travelling(result, var)[None] if isinstance(part, Partial) else result
            for result, part, var in results
        ]

    def sharded(*args: Any) -> list[Any]:
        whole = dict(zip(loop.arguments, map(split.held, loop.arguments, args)))
        # XLA can't lower `axis_index` where other axes are automatic.
        starts = jnp.arange(split.shards, dtype=jnp.int32) * size
        operands = [(starts, 0), *((whole[var], axis) for var, axis in loop.inputs)]
        results = jax.shard_map(
            local,
            mesh=split.mesh_here,
            in_specs=tuple(split.spec(axis) for _, axis in operands),
            out_specs=[split.spec(part) for part in parts],
            axis_names=split.manual,
            check_vma=False,
        )(*(split.placed(*each) for each in operands))
        if not combines:
            return list(results)
        return [
            COMBINE_SHARDS[part](result, (0,)).astype(var.aval.dtype)
            if isinstance(part, Partial)
            else restated(loop.graph, var, result)
            for result, part, var in zip(results, parts, loop.outputs)
        ]

    return sharded
