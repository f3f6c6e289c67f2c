"""`SimplifyProducts`: only what is read is built, and in the cheapest order.

s:f32[N,N] = exp (dot_general a b.T)
d = diagonal s                          ->    d = exp (the sum over each row of a * b)

m:f32[D,D] = add w (dot_general a b)
y = dot_general x m                     ->    y = x @ w + (x @ a) @ b
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfuse.analysis import sensitivity
from jaxfuse.analysis.sensitivity import Surroundings
from jaxfuse.analysis.ties import Ties
from jaxfuse.context import Context, target_of
from jaxfuse.cost import Target
from jaxfuse.cost.work import flops
from jaxfuse.ir import Graph, Scope, descend, nbytes, size
from jaxfuse.objective import Objective
from jaxfuse.transforms.actions import Action, Finder
from jaxfuse.transforms.preparing.calls import with_plain_calls_opened
from jaxfuse.transforms.simplify_products.chains import Chains, Reordering
from jaxfuse.transforms.simplify_products.contracting import reorder
from jaxfuse.transforms.simplify_products.entries import Entries
from jaxfuse.transforms.simplify_products.residuals import with_products_beside_readers
from jaxfuse.transforms.simplify_products.sampling import compute_entries
from jaxfuse.transforms.splicing import Edit

_FORCE = 'policy="always" simplifies it anyway'
# A new order may bare another.
_ROUNDS = 3
# The prices are rough, so a new order must save this part of the time of what it does without.
_SAVED = 0.25


@dataclasses.dataclass(frozen=True)
class ReadEntries(Action):
    forced: bool

    name, hint = "computing only the entries that are read", _FORCE

    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        ready = descend(jaxpr, functools.partial(with_plain_calls_opened, context.nested))
        done = _repeatedly(ready, lambda body, scope: self._in_body(body, scope, context))
        return jaxpr if done is ready else done

    def _in_body(self, jaxpr: ClosedJaxpr, scope: Scope, context: Context) -> ClosedJaxpr:
        plan, target = Entries(_ties(jaxpr, scope, context)), target_of(context)
        edit, eqns = Edit(plan.graph), jaxpr.eqns
        for group in plan.groups():
            inner = [eqns[at] for at in group if at in plan.sampled or at in plan.sparse]
            seconds = sum(_seconds(eqn, target) for eqn in inner) * scope.trips
            if self.forced or seconds > len(inner) * _least_seconds(target):
                compute_entries(edit, plan, group)
                largest = max(inner, key=lambda eqn: size(eqn.outvars[0]))
                context.applied(f"only a few entries of {_type(largest)} are computed", largest)
        return edit.finish()


@dataclasses.dataclass(frozen=True)
class Reorder(Action):
    forced: bool

    name, hint = "taking products in another order", _FORCE

    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        ready = with_products_beside_readers(jaxpr, target_of(context))
        done = _repeatedly(ready, lambda body, scope: self._in_body(body, scope, context))
        return jaxpr if done is ready else done

    def _in_body(self, jaxpr: ClosedJaxpr, scope: Scope, context: Context) -> ClosedJaxpr:
        target = target_of(context)
        least = 0 if self.forced else _least_seconds(target)
        chains = Chains(_ties(jaxpr, scope, context), target, least)
        edit, chosen = Edit(chains.graph), []
        for plan in chains:
            if not self.forced and plan.saved < _SAVED * plan.hidden_seconds:
                continue
            largest = max(
                map(jaxpr.eqns.__getitem__, sorted(plan.hidden)), key=lambda e: size(e.outvars[0])
            )
            if reason := _obstacle(chains, plan, context):
                context.declined(f"{_type(largest)} is built: {reason}", largest)
            else:
                chosen.append(plan)
                context.applied(f"products take another order, without {_type(largest)}", largest)
        reorder(edit, chosen)
        return edit.finish()


@dataclasses.dataclass(frozen=True)
class OrderFinder(Finder):
    """Goes on with the turn once only the entries that are read are left."""

    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterable[Action]:
        return [Reorder(forced=False)]


def _obstacle(chains: Chains, plan: Reordering, context: Context) -> object:
    if context.nested and plan.has_links:
        return "a gradient may be taken outside, and would meet rows that nothing gathers"
    return chains.tie(plan)


def _repeatedly(
    jaxpr: ClosedJaxpr, rewrite: Callable[[ClosedJaxpr, Scope], ClosedJaxpr]
) -> ClosedJaxpr:
    def rounds(body: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
        for _ in range(_ROUNDS):
            if (new := rewrite(body, scope)) is body:
                break
            body = new
        return body

    return descend(jaxpr, rounds)


def _ties(jaxpr: ClosedJaxpr, scope: Scope, context: Context) -> Ties:
    backward = functools.reduce(
        lambda own, eqn: sensitivity.is_backward(eqn, own), scope.parents, False
    )
    exposed = [bool(scope.parents)] * len(jaxpr.out_avals)
    return Ties(Graph(jaxpr), Surroundings(exposed, backward, context.nested))


def _least_seconds(target: Target) -> float:
    return target.launch_seconds + target.wake_seconds


def _seconds(eqn: JaxprEqn, target: Target) -> float:
    moved = sum(map(nbytes, (*eqn.invars, *eqn.outvars)))
    return flops(eqn) / target.product_flops["F32"] + moved / target.bandwidth


def _type(eqn: JaxprEqn) -> str:
    return eqn.outvars[0].aval.str_short(short_dtypes=True)
