"""From the description of a group to a JAX function that launches its kernel."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfuse.kernels import blocks, operations
from jaxfuse.kernels.backend import Backend, Launch, Ref
from jaxfuse.kernels.group import Group, Leaf, Load, Operand


def run_group(group: Group, backend: Backend, *arguments: jax.Array) -> list[jax.Array]:
    """Each leaf's results and then its sums, leaf after leaf, from one launch."""
    name = group.name
    group, buffers = _as_buffers(group, backend, arguments)
    formula, leaves = group.formula, group.leaves
    widths = [
        backend.widths(leaf.shape, [o.shape for o in leaf.operands if _is_broadcast(o, leaf)])
        for leaf in leaves
    ]
    spans = blocks.spans([leaf.size for leaf in leaves], widths)
    programs = spans[-1].programs.stop

    result_dtypes = [formula.steps[i].dtype for i in formula.results]
    sum_dtypes = [formula.steps[i].dtype for i in formula.sums]
    results = [
        jax.ShapeDtypeStruct((leaf.size,), _stored(dtype))
        for leaf in leaves
        for dtype in result_dtypes
    ]
    # Each program writes its own partial sum: atomics would add in a different order on each run.
    partials = [
        jax.ShapeDtypeStruct((programs,), jnp.promote_types(dtype, jnp.float32))
        for dtype in sum_dtypes
    ]
    overwrites = [argument for leaf in leaves for argument in leaf.overwrites]
    aliases = {argument: i for i, argument in enumerate(overwrites) if argument is not None}

    def body(program: jax.Array, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        run = functools.partial(_run_block, group, backend, program, inputs, outputs)
        blocks.dispatch(program, spans, run)

    written = backend.run(Launch(name, body, programs, results + partials, aliases), buffers)

    flat_results = iter(written)
    totals = [
        _totals(partial, position, leaves, spans)
        for position, partial in enumerate(written[len(results) :])
    ]
    outputs = []
    for i, leaf in enumerate(leaves):
        outputs += [next(flat_results).reshape(leaf.shape).astype(d) for d in result_dtypes]
        outputs += [total[i].astype(d) for total, d in zip(totals, sum_dtypes, strict=True)]
    return outputs


def _stored(dtype: np.dtype) -> np.dtype:
    """Memory has no single bits."""
    return np.dtype("int8") if dtype == np.bool_ else dtype


def _is_broadcast(operand: Operand, leaf: Leaf) -> bool:
    return 1 < math.prod(operand.shape) < leaf.size


def _as_buffers(
    group: Group, backend: Backend, arguments: Sequence[jax.Array]
) -> tuple[Group, list[jax.Array]]:
    """Flattens the arguments, and writes out the broadcasts that the back end can't follow."""
    buffers = [x.reshape(-1).astype(_stored(x.dtype)) for x in arguments]

    def readable(operand: Operand, leaf: Leaf) -> Operand:
        if not _is_broadcast(operand, leaf) or backend.can_broadcast(leaf.shape, operand.shape):
            return operand
        source = buffers[operand.argument].reshape(operand.shape)
        buffers.append(jnp.broadcast_to(source, leaf.shape).reshape(-1))
        return Operand(len(buffers) - 1, leaf.shape)

    leaves = tuple(
        dataclasses.replace(leaf, operands=tuple(readable(o, leaf) for o in leaf.operands))
        for leaf in group.leaves
    )
    return Group(group.formula, leaves), buffers


def _run_block(
    group: Group,
    backend: Backend,
    program: jax.Array,
    inputs: Sequence[Ref],
    outputs: Sequence[Ref],
    span: blocks.Span,
) -> None:
    """The work of one program: load, evaluate, store."""
    formula, leaf = group.formula, group.leaves[span.leaf]
    start = (program - span.programs.start) * span.width + span.start
    shape = backend.block_shape(span.width)

    def load(step: Load) -> jax.Array:
        operand = leaf.operands[step.position]
        ref = inputs[operand.argument]
        if ref.size == 1:
            block = ref[0]
        elif _is_broadcast(operand, leaf):
            block = backend.load_broadcast(ref, start, span.width, leaf.shape, operand.shape)
        else:
            block = backend.load(ref, start, span.width)
        block = operations.convert(block, step.dtype)
        return block if block.ndim else lax.broadcast(block, shape)

    operands = [load(step) for step in formula.steps if isinstance(step, Load)]
    results, summed = formula.evaluate(operands, shape)
    backend.finish_loads()
    for ref, block in zip(outputs[span.leaf * len(results) :], results):
        backend.store(ref, start, operations.convert(block, ref.dtype))
    for ref, block in zip(outputs[len(group.leaves) * len(results) :], summed):
        ref[program] = backend.sum(operations.widened(block), start, leaf.size)


def _totals(
    partials: jax.Array, position: int, leaves: Sequence[Leaf], spans: Sequence[blocks.Span]
) -> list[jax.Array]:
    """Each leaf's sum, from the partial sums of all programs."""
    first_program = {span.leaf: span.programs.start for span in reversed(spans)}
    totals, stop = [], len(partials)
    for i in reversed(range(len(leaves))):
        if position in leaves[i].pooled:
            totals.append(jnp.zeros((), partials.dtype))
        else:
            totals.append(partials[first_program[i] : stop].sum())
            stop = first_program[i]
    return totals[::-1]
