"""Moving masks into the bodies that read them. `grad` takes them out of a `scan`, at full size."""

import functools
from collections.abc import Collection
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, jaxpr_as_fun

from jaxfuse import _jax
from jaxfuse.analysis.inflation import inflated_values
from jaxfuse.ir import Family, Form, Graph, Scope, control, form_of, rule_for, size, variables
from jaxfuse.ir.scopes import rewrite_bodies
from jaxfuse.transforms.residuals import can_repeat
from jaxfuse.transforms.splicing import Edit, as_function

_CHEAP = Family.ARITHMETIC, Family.BROADCAST, Family.INDEXING, Family.RESHAPE


def with_masks_inside(
    jaxpr: ClosedJaxpr, least_elements: float, and_constants: bool = False
) -> ClosedJaxpr:
    """Moves each cheap inflated value of at least so many elements, as deep as it is read."""

    def visit(body: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
        return rewrite_bodies(_one_level(body, least_elements, and_constants), scope, visit)

    moved = visit(jaxpr, Scope())
    return jaxpr if moved is jaxpr else _jax.without_dead_code(moved)


def _takes_masks(eqn: JaxprEqn) -> bool:
    plain = eqn.primitive.name == "cond" or form_of(eqn) in (Form.SCAN, Form.WHILE, Form.CHECKPOINT)
    return plain and not eqn.effects and not control(eqn).is_ragged


def _one_level(jaxpr: ClosedJaxpr, least_elements: float, and_constants: bool) -> ClosedJaxpr:
    if not (holders := [index for index, eqn in enumerate(jaxpr.eqns) if _takes_masks(eqn)]):
        return jaxpr
    edit = Edit(graph := Graph(jaxpr))
    inflated, expensive = inflated_values(graph)
    cheap = {
        var
        for var in inflated - expensive
        if size(var) >= least_elements and can_repeat(graph.eqns[graph.producer[var]])
    }
    cheap |= _constants(graph) if and_constants else set()
    for index in holders:
        view = control(graph.eqns[index])
        fixed = view.split_inputs(view.inputs(view.eqn.invars))[0]
        if masks := [var for var in variables(fixed) if var in cheap]:
            _move(edit, index, masks, cheap)
    return edit.finish()


def _constants(graph: Graph) -> set[Var]:
    """Numbers and positions: what cheap work makes of no input."""
    found: set[Var] = set()
    for eqn in graph.eqns:
        family = rule_for(eqn).family
        is_number = family is Family.TRANSCENDENTAL and size(eqn.outvars[0]) == 1
        is_cheap = family in _CHEAP or is_number
        if is_cheap and found.issuperset(variables(eqn.invars)) and can_repeat(eqn):
            found.update(eqn.outvars)
    return found


def _move(edit: Edit, index: int, masks: list[Var], cheap: Collection[Var]) -> None:
    graph, makers, pending = edit.graph, set[int](), list(masks)
    while pending:
        if (var := pending.pop()) in cheap and graph.producer[var] not in makers:
            makers.add(graph.producer[var])
            pending += variables(graph.eqns[graph.producer[var]].invars)
    sources, eqn = graph.inputs_of(makers), graph.eqns[index]
    make, view = as_function(graph, makers, sources, masks), control(eqn)

    def again(*args: Any) -> Any:
        operands = list(args[len(sources) :])

        def run(body: ClosedJaxpr, *given: Any) -> Any:
            made = dict(zip(masks, make(*args[: len(sources)])))
            named = zip(view.inputs(eqn.invars)[: view.consts], given)
            fixed = [made.get(x, value) if isinstance(x, Var) else value for x, value in named]
            return jaxpr_as_fun(body)(*fixed, *given[view.consts :])

        branches = [functools.partial(run, body) for body in view.branches]
        with _jax.context_of(eqn):
            if not view.is_loop:
                return (_jax.cond_like if view.steering else _remat_like)(eqn, branches, operands)
            consts, init, xs = view.split_inputs(view.inputs(operands))
            step = lambda carry, row: view.split_results(branches[0](*consts, *carry, *row))
            goes_on = functools.partial(view.goes_on, operands[: view.steering])
            final, ys = view.loop_again(step, init, xs, goes_on)
        return [*final, *ys]

    edit.replace([index], again, [*sources, *eqn.invars], eqn.outvars)


def _remat_like(eqn: JaxprEqn, branches: list[Any], operands: list[Any]) -> Any:
    return _jax.remat_like(eqn, branches[0], operands)
