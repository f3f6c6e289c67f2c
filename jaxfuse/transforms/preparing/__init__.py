"""Small rewrites that gain nothing themselves, and clear the way for a loop over rows."""

import functools

from jax.extend.core import ClosedJaxpr

from jaxfuse import _jax
from jaxfuse.context import Context, target_of
from jaxfuse.cost.target import Compiler
from jaxfuse.ir import descend
from jaxfuse.transforms.indexing import with_batching_axes
from jaxfuse.transforms.preparing.calls import with_solves_opened
from jaxfuse.transforms.preparing.margins import with_margins_cut_first
from jaxfuse.transforms.preparing.products import with_small_left_factors
from jaxfuse.transforms.preparing.twins import with_twins_merged


def prepared(jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
    """The same object each time, so that a site means the same to a finder and to its action."""
    return _if_changed(jaxpr, target_of(context).compiler, context.nested) or jaxpr


@_jax.cache_by_jaxpr
def _if_changed(jaxpr: ClosedJaxpr, compiler: Compiler, nested: bool) -> ClosedJaxpr | None:
    """`None` for no change, or the cache would keep the jaxpr alive."""
    steps = [with_twins_merged, with_margins_cut_first, with_batching_axes]
    steps += [] if nested else [with_solves_opened]
    if compiler.transposes_left_factor:
        steps.append(functools.partial(with_small_left_factors, compiler.lopsided_factors))
    return None if (ready := functools.reduce(descend, steps, jaxpr)) is jaxpr else ready
