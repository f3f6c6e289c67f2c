"""A long `scan` and its backward loop, a segment at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Var, jaxpr_as_fun

from jaxfuse import _jax
from jaxfuse._jax.casts import zeros
from jaxfuse.ir import nbytes
from jaxfuse.ir.loops import Loop
from jaxfuse.transforms.scan_residuals import ScanResiduals
from jaxfuse.transforms.splicing import Edit
from jaxfuse.transforms.tiles import Tile


def segment_steps(stacks: ScanResiduals) -> int:
    """The length at which a carry for each segment and the residuals of one take the least."""
    writer, _ = stacks.loops
    carry, length = max(sum(map(nbytes, writer.carry)), 1), writer.length
    best = round(length * math.sqrt(carry / max(stacks.nbytes, 1)))
    best = min(max(best, math.isqrt(length) // 4, 1), length)
    # Steps left over need another copy of both loops.
    even = (n for n in range(math.ceil(best / 1.5), int(best * 1.5) + 1) if length % n == 0)
    return min(even, key=lambda n: abs(n - best), default=best)


def segmented_bytes(stacks: ScanResiduals, steps: int) -> int:
    writer, _ = stacks.loops
    carries = math.ceil(writer.length / steps) * sum(map(nbytes, writer.carry))
    return carries + stacks.nbytes * steps // writer.length


def in_segments(stacks: ScanResiduals, steps: int) -> ClosedJaxpr:
    """The writer stores only the carry that each segment starts with, and the reader redoes it."""
    (writer, reader), edit = stacks.loops, Edit(stacks.graph)
    kept = [y for y in writer.ys if y not in stacks.residuals]
    forward, again = _stacking(writer, kept), _stacking(writer, [*stacks.residuals])
    has_rest = bool(writer.length % steps)

    def write(*operands: Any) -> list[Any]:
        consts, init, xs = writer.split_inputs(operands)

        def segment(tile: Tile, carry: list[Any], _: Any) -> tuple[Any, Any, Any]:
            rows = [tile.take(x, 0) for x in xs]
            return *_run(writer, forward, tile, consts, carry, rows), carry

        final, ys, starts = _each_segment(writer, steps, segment, init, kept, (None, None))
        return [*final, *ys, *jax.tree.leaves(starts)]

    results = edit.emit(write, writer.eqn.invars, stacks.writer)
    edit.remove([stacks.writer])
    edit.substitute(dict(zip([*writer.final, *kept], results)))
    stored = results[len(writer.final) + len(kept) :]
    is_residual = [isinstance(x, Var) and x in stacks.residuals for x in reader.xs]
    others = [x for x, dropped in zip(reader.xs, is_residual) if not dropped]
    groups = [writer.consts, writer.xs, stored, reader.consts, reader.init, others]

    def read(*operands: Any) -> list[Any]:
        remaining = iter(operands)
        fixed, given, starts, consts, init, xs = ([next(remaining) for _ in g] for g in groups)

        def segment(tile: Tile, carry: list[Any], start: list[Any]) -> tuple[Any, Any, Any]:
            _, made = _run(writer, again, tile, fixed, start, [tile.take(x, 0) for x in given])
            redone, own = dict(zip(stacks.residuals, made)), (tile.take(x, 0) for x in xs)
            rows = [
                redone[x] if dropped else next(own) for x, dropped in zip(reader.xs, is_residual)
            ]
            return *_run(reader, reader.view.body, tile, consts, carry, rows), None

        count = len(writer.carry)
        extras = starts[:count], starts[count:] if has_rest else None
        final, ys, _ = _each_segment(reader, steps, segment, init, reader.ys, extras)
        return [*final, *ys]

    edit.replace([stacks.reader], read, [a for g in groups for a in g], reader.eqn.outvars)
    return edit.finish()


def _stacking(loop: Loop, ys: Sequence[Var]) -> ClosedJaxpr:
    """The loop's body, with only these of its stacked results."""
    body = loop.view.body
    inside = dict(zip(loop.eqn.outvars, body.jaxpr.outvars))
    outvars = [inside[var] for var in (*loop.final, *ys)]
    return _jax.without_dead_code(_jax.rebuild(body, body.eqns, outvars))


def _run(
    loop: Loop, body: ClosedJaxpr, tile: Tile, consts: list[Any], carry: list[Any], xs: list[Any]
) -> tuple[list[Any], list[Any]]:
    step = lambda carry, x: loop.split_results(jaxpr_as_fun(body)(*consts, *carry, *x))
    settings = {name: loop.eqn.params[name] for name in ("reverse", "unroll")}
    return lax.scan(step, carry, xs, tile.size, **settings)


def _each_segment(
    loop: Loop,
    steps: int,
    segment: Callable[[Tile, list[Any], Any], tuple[Any, Any, Any]],
    init: list[Any],
    ys: Sequence[Var],
    extras: tuple[Any, Any],
) -> tuple[list[Any], list[Any], tuple[Any, Any]]:
    """Runs the segments in the loop's direction, and joins their `ys`.

    A segment also takes and yields something of its own. Of both there is a pair: that of the full
    segments, stacked, and that of the steps left over at the end.
    """
    (count, rest), reverse = divmod(loop.length, steps), loop.eqn.params["reverse"]

    def run(state: Any, tile: Tile, extra: Any) -> tuple[Any, Any]:
        carry, rows, own = segment(tile, state[0], extra)
        return (carry, [tile.gather(total, each, 0) for total, each in zip(state[1], rows)]), own

    def full(state: Any, row: tuple[Any, Any]) -> tuple[Any, Any]:
        return run(state, Tile(loop.length, steps, row[0]), row[1])

    with _jax.context_of(loop.eqn):
        state, last = (init, [zeros(y.aval) for y in ys]), None
        left_over = Tile(loop.length, rest, count * steps)
        if rest and reverse:
            state, last = run(state, left_over, extras[1])
        rows = jnp.arange(count, dtype=jnp.int32) * steps, extras[0]
        state, stacked = lax.scan(full, state, rows, reverse=reverse)
        if rest and not reverse:
            state, last = run(state, left_over, extras[1])
    return *state, (stacked, last)
