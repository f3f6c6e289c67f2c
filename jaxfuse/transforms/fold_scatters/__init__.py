"""`FoldScatters`: the gradient of a gather never becomes an array.

g:f32[N,V] = scatter-add zeros labels ct      ->    g = select_n (eq iota labels) 0 ct

g:f32[V,D] = scatter-add zeros ids ct         ->    g:f32[n,D] = the sums of ct for each id
table = sub table (mul rate g)                      table[ids] = sub table[ids] (mul rate g)
"""

import dataclasses
import functools

from jax.extend.core import ClosedJaxpr

from jaxfuse.analysis.shardings import Shardings
from jaxfuse.analysis.zeros import is_zero
from jaxfuse.arguments import format_bytes
from jaxfuse.context import Context, shardings_in, target_of
from jaxfuse.ir import Graph, Scope, descend, nbytes, walk
from jaxfuse.transforms.actions import Action
from jaxfuse.transforms.fold_scatters.in_place import update_rows
from jaxfuse.transforms.fold_scatters.masks import as_mask, has_one_entry_a_row, is_narrowed
from jaxfuse.transforms.fold_scatters.sparsity import Blocker, sparse_updates
from jaxfuse.transforms.indexing import with_batching_axes
from jaxfuse.transforms.splicing import Edit

_FORCE = 'policy="always" folds it anyway'
# Finding the distinct rows pays if there are so many times more in the table.
_SPARSE = 4


@dataclasses.dataclass(frozen=True)
class Fold(Action):
    forced: bool

    name, hint = "folding a scatter", _FORCE

    def _matters(self, array_bytes: int, context: Context) -> bool:
        """An array that fits a cache is made sooner than it is avoided."""
        return self.forced or array_bytes > target_of(context).cache_bytes

    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        scatters = (eqn for eqn, _ in walk(jaxpr) if eqn.primitive.name == "scatter-add")
        if not any(self._matters(nbytes(eqn.outvars[0]), context) for eqn in scatters):
            return jaxpr
        ready = descend(jaxpr, with_batching_axes)
        folded = descend(ready, lambda body, _: self._masks(body, context))
        shardings = shardings_in(context, folded)
        folded = descend(folded, functools.partial(self._rows, shardings, context))
        return jaxpr if folded is ready else folded

    def _masks(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        if not (found := [i for i, eqn in enumerate(jaxpr.eqns) if has_one_entry_a_row(eqn)]):
            return jaxpr
        edit = Edit(graph := Graph(jaxpr))
        for index in found:
            eqn = graph.eqns[index]
            array_bytes = nbytes(eqn.outvars[0])
            if not is_zero(graph, eqn.invars[0]) or not self._matters(array_bytes, context):
                continue
            if not self.forced and not target_of(context).compiler.fuses_masks:
                context.declined("a mask would take more memory than the scatter here", eqn, _FORCE)
            elif not self.forced and not is_narrowed(graph, eqn):
                context.declined("a mask would spare no array: no cast follows it", eqn, _FORCE)
            else:
                edit.replace([index], functools.partial(as_mask, eqn), eqn.invars, eqn.outvars)
                context.applied(
                    f"a scatter into {format_bytes(array_bytes)} of zeros is a mask", eqn
                )
        return edit.finish()

    def _rows(
        self, shardings: Shardings, context: Context, jaxpr: ClosedJaxpr, scope: Scope
    ) -> ClosedJaxpr:
        if not any(eqn.primitive.name == "scatter-add" for eqn in jaxpr.eqns):
            return jaxpr
        edit = Edit(graph := Graph(jaxpr))
        for plan in sparse_updates(graph):
            if not self._matters(nbytes(table := plan.table), context):
                continue
            if isinstance(plan, Blocker):
                context.declined(f"a scatter into zeros stays an array: {plan.reason}", plan.eqn)
                continue
            eqn, length = graph.eqns[plan.scatters[0]], table.aval.shape[plan.axis]
            if context.nested:
                reason = "a scatter into zeros stays an array: a gradient may be taken outside"
                context.declined(reason, eqn, "put fuse around the outermost function")
            elif not self.forced and _SPARSE * plan.entries > length:
                context.declined(
                    "a scatter into zeros may touch too many rows to gain", eqn, _FORCE
                )
            elif not self.forced and any(shardings[table]):
                context.declined("a scatter into zeros stays an array: it is sharded", eqn, _FORCE)
            else:
                update_rows(edit, plan)
                touched = min(plan.entries, length)
                context.applied(
                    f"at most {touched:,} of {length:,} rows are updated, in place", eqn
                )
        return edit.finish()
