"""When the devices' own totals could lose digits that the loop keeps.

Terms that cancel on each trip must not be added up apart: the result would be the small difference
of large totals. No jaxpr says how large its values are, so whatever may cancel stays in the loop.
"""

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jaxfuse._jax import Atom
from jaxfuse.analysis.zeros import is_zero, uniform_value
from jaxfuse.ir import LOOPS, Graph, control, form_of, is_inexact, rule_for
from jaxfuse.ir.loops import Loop

OTHER_TERM = "it meets a term that is not summed with it, and the two may cancel"
OPPOSITE_TERMS = "it meets another sum with what may be the opposite sign, and the two may cancel"
LARGE_START = "the total may not start at zero, and the terms may cancel its start"
ROUNDED = "it is rounded to a narrower type on each trip, which no device's own total can be"
HINTS = {
    OTHER_TERM: "add that term before the reduction, or once after the loop",
    OPPOSITE_TERMS: "subtract before the reduction",
    LARGE_START: "start from zeros, and add the start after the loop",
    ROUNDED: "keep the total in the wider type, and cast it after the loop",
}


def sign_of_step(graph: Graph, eqn: JaxprEqn, operand: int) -> int | None:
    """The sign that a linear equation gives this operand, or `None` if that isn't known."""
    name = eqn.primitive.name
    if name not in ("mul", "div"):
        return -1 if name == "neg" or (name == "sub" and operand == 1) else 1
    scale = uniform_value(graph, eqn.invars[1 - operand])
    if scale is None or np.iscomplexobj(scale):
        return None
    return -1 if scale < 0 else 1


def joins_cotangents(eqn: JaxprEqn) -> bool:
    """Autodiff adds up the parts of one gradient with this, such as those of a tied weight."""
    return eqn.primitive.name == "add_any"


class Starts:
    """Which totals start at zero, in a jaxpr whose calls are inlined."""

    def __init__(self, jaxpr: ClosedJaxpr) -> None:
        self._inputs: dict[Var, bool] = {}
        self._visit(Graph(jaxpr))

    def is_harmless(self, graph: Graph, atom: Atom) -> bool:
        """Whether it is exact, zero or NaN, or what an outer loop has of the same sum so far."""
        return not is_inexact(atom) or self._vanishes(graph, atom)

    def _vanishes(self, graph: Graph, atom: Atom) -> bool:
        while not is_zero(graph, atom):
            if isinstance(atom, Literal):
                return _is_zeros(atom.val)
            if not (eqn := graph.maker(atom)):
                return self._inputs.get(atom, False)
            if eqn.primitive.name == "mul":
                return any(is_zero(graph, factor) for factor in eqn.invars)
            if not rule_for(eqn).keeps_values and eqn.primitive.name != "reshard":
                return False
            atom = eqn.invars[0]
        return True

    def _visit(self, graph: Graph) -> None:
        for var, value in zip(graph.jaxpr.jaxpr.constvars, graph.jaxpr.consts):
            self._note(var, _is_zeros(value))
        for eqn in filter(form_of, graph.eqns):
            view = control(eqn)
            given = [self._vanishes(graph, atom) for atom in view.inputs(eqn.invars)]
            for body in map(Graph, view.branches):
                for at, (var, vanishes) in enumerate(zip(body.invars, given)):
                    is_kept = at not in view.threaded or _is_handed_on(body, var, view.threaded[at])
                    self._note(var, vanishes and is_kept)
                self._visit(body)

    def _note(self, var: Var, vanishes: bool) -> None:
        # JAX shares a body among calls.
        self._inputs[var] = vanishes and self._inputs.get(var, True)


def _is_zeros(value: object) -> bool:
    """An array on a device is not read: that would be a transfer."""
    return isinstance(value, np.ndarray) and value.dtype.kind in "fcV" and not value.any()


def _is_handed_on(body: Graph, carry: Var, position: int) -> bool:
    """Whether only an inner loop changes this carry."""
    if not (eqn := body.maker(result := body.outvars[position])) or form_of(eqn) not in LOOPS:
        return False
    inner = Loop(eqn)
    return any(start is carry and end is result for start, end in zip(inner.init, inner.final))
