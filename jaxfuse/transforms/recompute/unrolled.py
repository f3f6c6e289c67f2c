"""Residuals of a forward pass that lies in the same jaxpr as its backward pass.

h = dot_general x w;  t = tanh h            h = dot_general x w;  t = tanh h
...                                   ->    ...
dw = backward g t                           dw = backward g (tanh h), once g is there
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse._jax.casts import cast_like
from jaxfuse.analysis.sensitivity import Surroundings
from jaxfuse.analysis.ties import Ties
from jaxfuse.arguments import format_bytes, format_flops
from jaxfuse.context import Context, shardings_in, target_of
from jaxfuse.cost import Estimate
from jaxfuse.cost.work import flops
from jaxfuse.ir import (
    LOOPS,
    Form,
    Graph,
    Scope,
    descend,
    holds,
    inline_calls,
    is_array,
    is_inexact,
    nbytes,
    variables,
)
from jaxfuse.ir.inlining import copy_into
from jaxfuse.transforms.actions import Finder, Forced, power_of_two
from jaxfuse.transforms.residuals import Cut, cheapest_cut
from jaxfuse.transforms.scheduler import schedule_as_usual
from jaxfuse.transforms.splicing import Edit, barrier

# The prices that are tried: how many FLOPs a byte of memory is worth.
FLOPS_PER_BYTE = (0, 8, 64, 256, 1024, 1e6)
# Residuals are worth a change to their loop from this part of the aim on.
LEAST_SHARE = 1 / 8
_MOST_SEGMENTS = 128


@dataclasses.dataclass(frozen=True)
class RecomputeUnrolled(Forced):
    """Stores fewer residuals, starting with those that free the most bytes for the least work.

    Attributes:
        share: The part of the forward pass, from its start, that has this price. The rest has the
            one below it.
        least_bytes: A loop's body that would free less, such as one of a tile, is left as it is.
    """

    flops_per_byte: float = FLOPS_PER_BYTE[-1]
    share: float = 1
    least_bytes: int = 0

    resort = 3

    def stronger(self, jaxpr: ClosedJaxpr, estimate: Estimate, aim: float) -> Iterable[Finder]:
        least_bytes = self.least_bytes or power_of_two(LEAST_SHARE * aim)
        return [RecomputeUnrolled(least_bytes=least_bytes)]

    def milder(self) -> Sequence[Sequence[Finder]]:
        steps = itertools.product(FLOPS_PER_BYTE[1:], (0.25, 0.5, 0.75, 1))
        below = (each for each in steps if each < (self.flops_per_byte, self.share))
        return [[RecomputeUnrolled(*each, self.least_bytes) for each in below]]

    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        shardings = shardings_in(context, flat := inline_calls(jaxpr))

        def rewrite(body: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
            if scope.within(Form.CHECKPOINT) or not any(map(_jax.is_backward, body.eqns)):
                return body
            if not (
                segments := plan(graph := Graph(body), self.flops_per_byte, self.share, context)
            ):
                return body
            largest = max((var for each in segments for var in each.dropped), key=nbytes)
            shards = shardings.shards(largest)
            freed = sum(segment.freed_bytes for segment in segments) // shards
            if scope.within(*LOOPS) and freed < self.least_bytes:
                return body
            work = sum(flops(graph.eqns[i]) for each in segments for i in each.cut.repeated)
            eqn = graph.eqns[graph.producer[largest]]
            context.applied(summary(freed, work * scope.trips // shards), eqn)
            return _rewrite(graph, segments, target_of(context).compiler.orders_by_barriers)

        rewritten = descend(flat, rewrite)
        if rewritten is flat:
            return jaxpr
        schedule_as_usual(context)
        return rewritten


def summary(freed: int, work: int) -> str:
    return f"{format_bytes(freed)} of residuals are recomputed, for {format_flops(work)} more"


@dataclasses.dataclass(frozen=True)
class Segment:
    """A piece of the forward pass that runs again when the backward pass has got to `trigger`."""

    cut: Cut
    dropped: list[Var]
    readers: list[int]
    trigger: Var
    freed_bytes: int


def plan(graph: Graph, flops_per_byte: float, share: float, context: Context) -> list[Segment]:
    backward = {index for index, eqn in enumerate(graph.eqns) if _jax.is_backward(eqn)}
    forward = sorted(graph.ancestors(backward) - backward)
    # What the user's own checkpoint chose to save stays saved.
    checkpoints = [graph.eqns[i] for i in backward if holds(graph.eqns[i], {"remat2"})]
    pinned = {var for eqn in checkpoints for var in variables(eqn.invars)}
    free = {*graph.invars, *graph.jaxpr.jaxpr.constvars, *graph.returned, *pinned}
    # The last piece is needed again at once, so nothing is gained there.
    pieces = list(_pieces(graph, forward, backward))[:-1]
    segments, ties = [], Ties(graph, Surroundings(nested=context.nested))
    lower = max(each for each in FLOPS_PER_BYTE if each < flops_per_byte)
    for number, piece in reversed(list(enumerate(pieces))):
        own = backward.union(piece)
        leaving = graph.outputs_of(piece)
        needed = [v for v in leaving if v not in free and own.issuperset(graph.consumers(v))]
        price = flops_per_byte if number < len(pieces) * share else lower
        if not price or not needed:
            continue
        cut = cheapest_cut(ties, target_of(context), piece, needed, price, free, pinned)
        repeated = set(cut.repeated)
        dropped = [var for var in needed if graph.producer[var] in repeated]
        # A piece may span an earlier gradient, whose backward pass can't wait for all of it.
        reading = {i for var in dropped for i in graph.consumers(var)} & backward
        readers = sorted(i for i in reading if i > cut.repeated[-1])
        freed = sum(map(nbytes, needed)) - sum(nbytes(v) for v in cut.stored if v not in free)
        if freed > 0 and readers and (trigger := cotangent_at(graph, backward, readers[0])):
            segments.append(Segment(cut, dropped, readers, trigger, freed))
            free.update(cut.stored)
    return segments


def _pieces(graph: Graph, forward: Sequence[int], backward: set[int]) -> Iterator[Sequence[int]]:
    """Splits the forward pass where little crosses, into pieces with about equal residuals.

    Their number balances what crosses, which is stored, against one piece, which is rebuilt.
    """
    place = {index: position for position, index in enumerate(forward)}
    residuals, change = np.zeros(len(forward)), np.zeros(len(forward) + 1)
    for position, index in enumerate(forward):
        for var in graph.eqns[index].outvars:
            readers = graph.consumers(var)
            residuals[position] += 0 if backward.isdisjoint(readers) else nbytes(var)
            change[position] += nbytes(var)
            change[max((place[i] for i in readers if i in place), default=position)] -= nbytes(var)
    if not (total := residuals.sum()):
        return
    crossing, so_far = np.cumsum(change)[:-1], np.cumsum(residuals)
    narrow = max(np.quantile(crossing, 0.25), 1)
    count = int(np.clip(np.sqrt(total / narrow), 2, _MOST_SEGMENTS))
    edges: list[int] = np.searchsorted(so_far, total * (np.arange(count) + 0.5) / count).tolist()
    ends = {
        low + int(crossing[low : high + 1].argmin()) + 1 for low, high in itertools.pairwise(edges)
    }
    bounds = sorted({0, *ends, len(forward)})
    yield from (forward[start:end] for start, end in itertools.pairwise(bounds))


def cotangent_at(graph: Graph, backward: set[int], index: int) -> Var | None:
    """The newest value of the backward pass that it still has to read when it reaches `index`."""
    for earlier in reversed(range(index)):
        for var in graph.eqns[earlier].outvars if earlier in backward else ():
            read = any(i >= index and i in backward for i in graph.consumers(var))
            if read and _can_gate(var) and is_inexact(var):
                return var
    return None


def _can_gate(var: Var) -> bool:
    """A partial sum, or a value on the host, can't be compared or selected."""
    return is_array(var) and _jax.is_plain_value(var.aval)


def _rewrite(graph: Graph, segments: Sequence[Segment], by_barrier: bool) -> ClosedJaxpr:
    edit = Edit(graph)
    for segment in segments:
        start, repeated = segment.readers[0], segment.cut.repeated
        sources = graph.inputs_of(repeated)
        eqns = [graph.eqns[index] for index in repeated]
        piece = _jax.detached(graph.jaxpr, eqns, sources, segment.dropped)
        # Either way, XLA can neither merge the copies with the originals nor run them early.
        if not by_barrier:
            operands = [*sources, *edit.emit(_true_after, [segment.trigger], start - 0.5)]
            piece = _gated(piece, Var(operands[-1].aval))
        else:
            trigger, *operands = edit.emit(barrier, [segment.trigger, *sources], start - 0.5)
            later = [index for index in graph.consumers(segment.trigger) if index >= start]
            edit.redirect(later, {segment.trigger: trigger})
        copies: list[JaxprEqn] = []
        again = copy_into(copies, piece, operands)
        edit.add(copies, start - 0.25)
        edit.redirect(segment.readers, dict(zip(segment.dropped, again)))
    return edit.finish()


def _true_after(trigger: Any) -> list[Any]:
    """True, though XLA can't tell without `trigger`. XLA:CPU drops barriers before it schedules."""
    return [jnp.isnan(trigger).any().astype(jnp.int32) < 2]


def _gated(piece: ClosedJaxpr, gate: Var) -> ClosedJaxpr:
    """`piece` with the last input `gate`, which is true, and which all its real work waits for."""
    graph = Graph(_jax.rebuild(piece, piece.eqns, invars=[*piece.jaxpr.invars, gate]))
    edit, waiting, passed = Edit(graph), set[int](), dict[Var, Atom]()
    axes = _jax.varying_axes(gate.aval)

    def pass_through(value: Any, is_open: Any) -> list[Any]:
        return [cast_like(jnp.where(is_open, value, jnp.zeros_like(value)), jax.typeof(value))]

    for index, eqn in enumerate(graph.eqns):
        operands = [v for v in variables(eqn.invars) if _can_gate(v)]
        operands = [v for v in operands if axes <= _jax.varying_axes(v.aval)]
        if not waiting.isdisjoint(graph.predecessors[index]):
            waiting.add(index)
        elif operands and flops(eqn):
            cheapest = min(operands, key=lambda var: (var not in passed, nbytes(var)))
            if cheapest not in passed:
                [passed[cheapest]] = edit.emit(pass_through, [cheapest, gate], index - 0.5)
            edit.redirect([index], {cheapest: passed[cheapest]})
            waiting.add(index)
    return edit.finish()
