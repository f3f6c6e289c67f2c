"""`BatchRepeats`: equal, independent pieces of work run as one batch.

a = scan: dot_general a a.T; ...          ab = scan: dot_general ab ab.T; ...   (batched)
b = scan: dot_general b b.T; ...    ->    a, b = unstack ab
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxfuse import _jax
from jaxfuse._jax.casts import cast_like
from jaxfuse.context import Context, shardings_in, target_of
from jaxfuse.cost import Target
from jaxfuse.ir import Scope, descend, nbytes
from jaxfuse.transforms.actions import Action
from jaxfuse.transforms.batch_repeats.lanes import Repeats, find_repeats
from jaxfuse.transforms.splicing import Edit, with_derivative_of

_FORCE = 'policy="always" batches them anyway'
# A batch that would raise the peak is halved at most so many times.
_MOST_HALVINGS = 5


@dataclasses.dataclass(frozen=True)
class Batch(Action):
    """Work that would take more than `most_bytes` at once runs in several batches."""

    forced: bool
    most_bytes: float = math.inf

    name, hint = "batching equal work", _FORCE

    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        return self._rewrite(jaxpr, context, [])

    def fallbacks(self, jaxpr: ClosedJaxpr, context: Context) -> Iterator[Action]:
        Batch(self.forced, most_bytes=1)._rewrite(jaxpr, context, sizes := list[int]())
        yield from (Batch(self.forced, max(sizes) / 2**n) for n in range(1, _MOST_HALVINGS + 1))

    def _rewrite(self, jaxpr: ClosedJaxpr, context: Context, sizes: list[int]) -> ClosedJaxpr:
        shardings, target = shardings_in(context, jaxpr), target_of(context)

        def rewrite(body: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
            if not (found := find_repeats(body, shardings, context.nested, self.forced)):
                return body
            edit = Edit(found[0].graph)
            for each in (each for each in found if self.forced or _pays(each, target)):
                sizes.append(each.lane_bytes * len(each.lanes))
                _batch(edit, each, max(math.ceil(sizes[-1] / self.most_bytes), 1), context)
            return edit.finish()

        return descend(jaxpr, rewrite)


def _pays(repeats: Repeats, target: Target) -> bool:
    copying = 2 * sum(map(nbytes, [*repeats.inputs[0], *repeats.outputs[0]])) / target.bandwidth
    return (repeats.launches - len(repeats.outputs[0]) - 1) * target.launch_seconds > copying / 2


def _batch(edit: Edit, repeats: Repeats, batches: int, context: Context) -> None:
    graph, count = edit.graph, len(repeats.lanes)
    width = math.ceil(count / batches)
    for start in range(0, count - 1, width) if width > 1 else ():
        _replace(edit, repeats, range(start, min(start + width, count)), context.nested)
    if width > 1:
        seed = graph.eqns[repeats.seed]
        kind = max(repeats.inputs[0], key=nbytes).aval.str_short(short_dtypes=True)
        context.applied(f"{count} equal pieces of work on {kind} run {width} at a time", seed)


def _replace(edit: Edit, repeats: Repeats, chosen: range, nested: bool) -> None:
    shared, width = repeats.shared, len(repeats.inputs[0])
    template = repeats.template
    avals = [var.aval for var in template.jaxpr.invars[len(shared) :]]

    def lane(common: Sequence[Any], own: Sequence[Any]) -> Any:
        return jaxpr_as_fun(template)(*common, *map(cast_like, own, avals))

    def apart(*args: Any) -> list[Any]:
        starts = range(len(shared), len(args), width)
        return [x for at in starts for x in lane(args[: len(shared)], args[at : at + width])]

    def batched(*args: Any) -> list[Any]:
        with _jax.marked_like(edit.graph.eqns[repeats.seed]):
            stacks = [jnp.stack(args[len(shared) + at :: width]) for at in range(width)]
        results = jax.vmap(functools.partial(lane, args[: len(shared)]))(stacks)
        return [each[row] for row in range(len(chosen)) for each in results]

    group = [index for at in chosen for index in repeats.lanes[at]]
    inputs = [*shared, *(atom for at in chosen for atom in repeats.inputs[at])]
    # In a stack, a lane without a tangent would get zeros, and zero times infinity is NaN.
    fun = with_derivative_of(apart, batched) if nested else batched
    edit.replace(group, fun, inputs, [var for at in chosen for var in repeats.outputs[at]])
