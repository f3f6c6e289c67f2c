"""Splicing a planned kernel in. Importing this loads Pallas."""

import functools

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.sharding import PartitionSpec

from jaxfuse import _jax
from jaxfuse._jax import AxisName
from jaxfuse.analysis.shardings import partitions_of
from jaxfuse.kernels import primitive
from jaxfuse.kernels.backend import Backend
from jaxfuse.kernels.build import build
from jaxfuse.transforms.fuse_elementwise.planning import Kernel
from jaxfuse.transforms.splicing import Edit


def rewrite(edit: Edit, kernel: Kernel, backend: Backend) -> None:
    """Replaces the kernel's chains with its launch, or raises `Unsupported` and changes nothing."""
    graph, translations = edit.graph, [chain.translation for chain in kernel.chains]
    replaced = [position for chain in kernel.chains for position in chain.positions]
    read = sorted({*replaced, *(position for each in translations for position in each.views)})
    outputs = [var for each in translations for var in (*each.results, *each.sums)]
    eqns = [graph.eqns[position] for position in read]
    reference = _jax.detached(graph.jaxpr, eqns, kernel.arguments, outputs)
    launch = functools.partial(primitive.call, _launch(kernel, backend), reference, backend)
    with _jax.context_of(graph.eqns[max(replaced)]):
        edit.replace(replaced, launch, kernel.arguments, outputs)


def _launch(kernel: Kernel, backend: Backend) -> ClosedJaxpr:
    """The kernel as a jaxpr on whole arrays. On several devices it runs shard by shard."""
    whole = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in kernel.arguments]
    mesh = kernel.placements[0].mesh
    if mesh is None:
        return build(kernel.group, backend, *whole)

    shards, in_specs = list(whole), [PartitionSpec()] * len(whole)
    out_specs: list[PartitionSpec] = []
    summed_over: list[tuple[AxisName, ...]] = []
    formula = kernel.group.formula
    for leaf, placement in zip(kernel.group.leaves, kernel.placements, strict=True):
        spec = partitions_of(placement.splits)
        for index in (operand.argument for operand in leaf.operands):
            if whole[index].size > 1:
                shards[index] = jax.ShapeDtypeStruct(leaf.shape, whole[index].dtype)
                in_specs[index] = spec
        out_specs += [spec] * len(formula.results) + [PartitionSpec()] * len(formula.sums)
        summed_over += [()] * len(formula.results)
        summed_over += [
            () if i in leaf.pooled else placement.axes for i in range(len(formula.sums))
        ]
    on_shards = jaxpr_as_fun(build(kernel.group, backend, *shards))

    @functools.partial(
        jax.shard_map, mesh=mesh, in_specs=tuple(in_specs), out_specs=out_specs, check_vma=False
    )
    def on_whole(*arguments: jax.Array) -> list[jax.Array]:
        outputs = zip(on_shards(*arguments), summed_over, strict=True)
        return [lax.psum(output, axes) if axes else output for output, axes in outputs]

    with _jax.kernel_context():
        return _jax.trace(on_whole, whole)
