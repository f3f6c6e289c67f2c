"""Moving reductions out of the end of a `checkpoint`, where `grad` puts those of its weights."""

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse.ir import LOOPS, Form, Graph, Scope, bodies, form_of
from jaxfuse.ir.inlining import copy_into
from jaxfuse.transforms.coalesce_collectives.reductions import SUMS, is_reduction
from jaxfuse.transforms.coalesce_collectives.routes import CASTS, count_uses, is_unary_linear
from jaxfuse.transforms.splicing import Edit


def leave_checkpoints(jaxpr: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
    """Only in a loop, whose carry the reductions may then reach."""
    found = [index for index, eqn in enumerate(jaxpr.eqns) if form_of(eqn) is Form.CHECKPOINT]
    if not found or not scope.within(*LOOPS):
        return jaxpr
    edit = Edit(Graph(jaxpr))
    for index in found:
        body = Graph(bodies(jaxpr.eqns[index])[0])
        if tails := _plan_tails(body):
            _cut_off(edit, index, body, tails)
    return edit.finish()


def _plan_tails(body: Graph) -> dict[int, list[int]]:
    """For each output that is a sum over devices, the equations from that reduction to it."""
    uses, tails = count_uses(body), {}
    for position, atom in enumerate(body.outvars):
        tail: list[int] = []
        while (index := body.producer_of(atom)) is not None and uses[atom] == 1:
            eqn = body.eqns[index]
            tail.append(index)
            if eqn.primitive.name in SUMS and is_reduction(eqn) and isinstance(eqn.invars[0], Var):
                tails[position] = tail[::-1]
            if eqn.primitive.name not in CASTS and not is_unary_linear(eqn):
                break
            [atom] = eqn.invars
    return tails


def _cut_off(edit: Edit, index: int, body: Graph, tails: dict[int, list[int]]) -> None:
    eqn = edit.graph.eqns[index]
    returned, results = list(body.outvars), list(eqn.outvars)
    after: list[JaxprEqn] = []
    for position, tail in tails.items():
        eqns = [body.eqns[each] for each in tail]
        [operand] = eqns[0].invars
        assert isinstance(operand, Var)
        rest = _jax.detached(body.jaxpr, eqns, [operand], [returned[position]])
        returned[position], results[position] = operand, Var(operand.aval)
        edit.substitute(
            {eqn.outvars[position]: copy_into(after, rest, [results[position]], eqn)[0]}
        )
    moved = {each for tail in tails.values() for each in tail}
    kept = [inner for each, inner in enumerate(body.eqns) if each not in moved]
    shorter = _jax.closed_like(_jax.rebuild(body.jaxpr, kept, returned), eqn.params["jaxpr"])
    eqn = _jax.with_bodies(eqn, eqn.params | {"jaxpr": shorter})
    edit.remove([index])
    edit.add([_jax.with_variables(eqn, eqn.invars, results), *after], index)
