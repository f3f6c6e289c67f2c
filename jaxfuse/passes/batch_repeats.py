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
from jaxfuse.context import Context, shardings_in
from jaxfuse.cost import Target
from jaxfuse.ir import Scope, descend, nbytes
from jaxfuse.transforms.batch_repeats.lanes import Repeats, find_repeats
from jaxfuse.transforms.offering import Option, Terms, WithPolicy
from jaxfuse.transforms.splicing import Edit, with_derivative_of

_FORCE = 'policy="always" batches them anyway'
# A batch that would raise the peak is halved at most so many times.
_MOST_HALVINGS = 5


@dataclasses.dataclass(frozen=True)
class BatchRepeats(WithPolicy):
    """Runs equal, independent subgraphs, such as a matrix optimizer's leaves, as one.

    Args:
        policy: `"profitable"` batches where launches cost more than stacking, as many as fit under
            the step's peak. `"always"` batches all of them.
    """

    is_quick = False

    def options(self, jaxpr: ClosedJaxpr, context: Context, terms: Terms) -> Iterator[Option]:
        if self.is_forced or terms.target.compiler.batches_products:
            yield Option(functools.partial(self._rewrite, terms), "batching equal work", _FORCE)
        else:
            context.declined("a batch of products is no faster than each alone here", hint=_FORCE)

    def _rewrite(self, terms: Terms, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        shardings, most_bytes = shardings_in(context, jaxpr), math.inf
        sizes: list[int] = []

        def rewrite(own: Context, body: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
            if not (found := find_repeats(body, shardings, context.nested, self.is_forced)):
                return body
            edit = Edit(found[0].graph)
            for each in (each for each in found if self.is_forced or _pays(each, terms.target)):
                sizes.append(each.lane_bytes * len(each.lanes))
                _batch(edit, each, max(math.ceil(sizes[-1] / most_bytes), 1), own)
            return edit.finish()

        for _ in range(_MOST_HALVINGS + 1):
            own = dataclasses.replace(context, findings=[])
            batched = descend(jaxpr, functools.partial(rewrite, own))
            if self.is_forced or batched is jaxpr:
                break
            if terms.estimate(batched).peak_bytes <= terms.estimate(jaxpr).peak_bytes:
                break
            most_bytes = min(most_bytes, max(sizes)) / 2
        if sizes and batched is jaxpr:
            context.declined("batching equal work would raise peak memory (estimated)", hint=_FORCE)
        context.findings += own.findings
        return batched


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
