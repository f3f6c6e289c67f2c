"""How a chain's arrays lie across devices. XLA can't partition a kernel, so it has to be known."""

import dataclasses
import math
from collections.abc import Mapping

from jax.extend.core import Var
from jax.sharding import AbstractMesh, AxisType, NamedSharding, Sharding

from jaxfuse._jax import AxisName
from jaxfuse.analysis.shardings import spec_of
from jaxfuse.ir import Graph, size
from jaxfuse.kernels.group import Shape
from jaxfuse.transforms.fuse_elementwise.buffers import Threading
from jaxfuse.transforms.fuse_elementwise.chains import Chain


@dataclasses.dataclass(frozen=True)
class Placement:
    """For each dimension, the axes of `mesh` that split it. Without a mesh there is one device."""

    mesh: AbstractMesh | None = None
    splits: tuple[tuple[AxisName, ...], ...] = ()

    @property
    def axes(self) -> tuple[AxisName, ...]:
        return tuple(axis for axes in self.splits for axis in axes)

    def shard_shape(self, shape: Shape) -> Shape:
        if self.mesh is None:
            return shape
        parts = (math.prod(self.mesh.shape[axis] for axis in axes) for axes in self.splits)
        return tuple(length // count for length, count in zip(shape, parts, strict=True))


def place(
    graph: Graph, chain: Chain, shardings: Mapping[Var, Sharding | None], threading: Threading
) -> Placement | str:
    """The placement of a chain on several devices, or the reason why it has none."""
    dense = chain.dense_operands
    if any(
        size(var) > 1 and var.aval.shape != chain.shape for var, _ in chain.translation.operands
    ):
        return "an operand is broadcast across several devices"
    found = [_placement_of(var, shardings.get(var)) for var in dense]
    known = list(dict.fromkeys(placement for placement in found if placement is not None))
    if len(known) > 1:
        return "its operands are sharded in different ways"
    # XLA chooses a gradient's sharding, but it has to meet that of the state that it updates.
    if not known or (None in found and not _updates_state(graph, chain, threading)):
        return "the sharding of its operands is not known, and a wrong guess would gather them"
    return known[0]


def _updates_state(graph: Graph, chain: Chain, threading: Threading) -> bool:
    """Whether a result replaces an input: a donated one, or one that the step uses elsewhere."""
    results, inside = chain.translation.results, set(chain.positions)
    inputs = (var for var in chain.dense_operands if var not in graph.producer)
    return any(result in threading for result in results) or (
        not graph.returned.isdisjoint(results)
        and any(not inside.issuperset(graph.consumers(var)) for var in inputs)
    )


def _placement_of(var: Var, sharding: Sharding | None) -> Placement | None:
    named: NamedSharding = sharding if isinstance(sharding, NamedSharding) else var.aval.sharding
    if named is not sharding and not named.mesh.are_all_axes_explicit:
        return None
    mesh, splits = named.mesh, spec_of(named.spec, var.aval.ndim)
    automatic = (AxisType.Auto,) * len(mesh.axis_names)
    return Placement(AbstractMesh(mesh.axis_sizes, mesh.axis_names, automatic), splits)
