"""Where the last bits of a value can decide a result: in a comparison, a root or a quotient.

Every use counts as such, unless the table of primitives says that it is harmless.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.ir import (
    Family,
    Form,
    Graph,
    Slope,
    control,
    is_array,
    is_inexact,
    primitives,
    rule_for,
    size,
    variables,
)

COMPARISONS = frozenset({"eq", "ge", "gt", "le", "lt", "ne"})


@dataclasses.dataclass(frozen=True)
class Surroundings:
    """What lies around a jaxpr.

    Attributes:
        exposed: For each of its results, whether it may reach a sensitive use. By default none does.
        backward: Whether it is a body of the backward pass. Its own equations don't say so.
        nested: Whether it may be differentiated later, which turns each kink into a jump.
    """

    exposed: Sequence[bool] = ()
    backward: bool = False
    nested: bool = False


def sensitive_operands(eqn: JaxprEqn, nested: bool) -> list[int]:
    """The positions of the numbers on whose last bits the equation may turn. Bodies don't count."""
    rule, name = rule_for(eqn), eqn.primitive.name
    numbers = [at for at, x in enumerate(eqn.invars) if isinstance(x, Var) and is_inexact(x)]
    if name in primitives.ELEMENTWISE and not rule.linear:  # An integer may hold a float's bits.
        numbers = [at for at, x in enumerate(eqn.invars) if isinstance(x, Var) and _is_number(x)]
    if rule.form:
        return numbers if nested and rule.form is Form.CUSTOM_DERIVATIVE else []
    if name == "convert_element_type":
        return [] if is_inexact(eqn.outvars[0]) else numbers
    if name == "div":
        return [at for at in numbers if at == 1]
    if rule.bilinear or rule.slope >= (Slope.SMOOTH if nested else Slope.KINKED):
        return []
    if name == "integer_pow" and eqn.params["y"] >= 0:
        return []
    if name in COMPARISONS and _tests_for_special_values(*eqn.invars):
        return []
    linear = range(len(eqn.invars))[rule.linear] if rule.linear else ()
    return [at for at in numbers if at not in linear]


def _is_number(var: Var) -> bool:
    return is_array(var) and var.aval.dtype != np.bool_


def _tests_for_special_values(left: Atom, right: Atom) -> bool:
    bounds = (x.val for x in (left, right) if isinstance(x, Literal) and is_inexact(x))
    return left is right or any(np.isinf(bound).all() for bound in bounds)


def is_backward(eqn: JaxprEqn, in_backward_body: bool) -> bool:
    """A body of the backward pass may also hold forward work, which it does again."""
    if _jax.is_in_scope(eqn, "rematted_computation"):
        return False
    return _jax.is_backward(eqn) or (in_backward_body and not _jax.is_differentiated(eqn))


def sums_cotangents(eqn: JaxprEqn, in_backward_body: bool) -> bool:
    """Such a sum is in no fixed order under `jit` either, so nothing can rely on its last bits."""
    rule = rule_for(eqn)
    sums = rule.family is Family.CONTRACTION or (rule.family is Family.REDUCTION and rule.linear)
    return bool(sums or _adds_up_rows(eqn)) and is_backward(eqn, in_backward_body)


def sums_a_gradient(graph: Graph, eqn: JaxprEqn) -> bool:
    """A sum over a finished gradient, as in the norm that clips it, counts as one of cotangents."""
    if eqn.primitive.name != "reduce_sum" or _jax.is_differentiated(eqn):
        return False
    follows = lambda e: e.primitive.name in primitives.ELEMENTWISE and not _jax.is_differentiated(e)
    maker = graph.maker(graph.origin(eqn.invars[0], follows))
    return (
        maker is not None and _jax.is_backward(maker) and size(eqn.invars[0]) > size(eqn.outvars[0])
    )


def _adds_up_rows(eqn: JaxprEqn) -> bool:
    """As an embedding's gradient does. A scatter of single entries may only put back what was picked."""
    if eqn.primitive.name != "scatter-add" or eqn.params["unique_indices"]:
        return False
    shape = eqn.invars[2].aval.shape
    window = math.prod(shape[axis] for axis in eqn.params["dimension_numbers"].update_window_dims)
    return 1 < window < math.prod(shape)


class Exposure:
    """The values of a jaxpr, at any depth, whose last bits may reach a sensitive use.

    Attributes:
        paired: For some equations, the positions of an operand and of a steep one that it keeps in
            check: the predicate of `where(x > 0, sqrt(x), 0)`, or the numerator of `x / abs(x)`.
    """

    def __init__(
        self, jaxpr: ClosedJaxpr, around: Surroundings, backward_from: float = np.inf
    ) -> None:
        self._around, self._exposed = around, set[Var]()
        self.paired: dict[JaxprEqn, list[tuple[int, int]]] = {}
        self._visit(jaxpr, around.exposed, 0 if around.backward else backward_from)

    def __contains__(self, atom: Atom) -> bool:
        return isinstance(atom, Var) and atom in self._exposed

    def _visit(self, jaxpr: ClosedJaxpr, results: Iterable[bool], backward_from: float) -> None:
        self._expose(jaxpr.jaxpr.outvars, results)
        self._find_pairs(jaxpr)
        for index, eqn in reversed(list(enumerate(jaxpr.eqns))):
            backward = index >= backward_from
            sensitive = sensitive_operands(eqn, self._around.nested)
            self._exposed.update(eqn.invars[at] for at in sensitive)
            if rule_for(eqn).form:
                self._enter(eqn, 0 if is_backward(eqn, backward) else np.inf)
            elif any(var in self for var in eqn.outvars) and not sums_cotangents(eqn, backward):
                self._exposed.update(variables(eqn.invars))

    def _find_pairs(self, jaxpr: ClosedJaxpr) -> None:
        # What may be NaN. And what is steep in each entry, not only in a statistic of many.
        doubtful, steep = set[Var](), set[Var]()
        for eqn in (each for each in jaxpr.eqns if each.primitive.name in primitives.ELEMENTWISE):
            name, [result] = eqn.primitive.name, eqn.outvars
            if not is_inexact(result):
                continue
            alike = [
                (at, x)
                for at, x in enumerate(eqn.invars)
                if isinstance(x, Var) and x.aval.shape == result.aval.shape
            ]
            sensitive = sensitive_operands(eqn, False)
            in_doubt = [at for at, x in alike if x in doubtful]
            large = [at for at, x in alike if x in steep or at in sensitive]
            if name == "select_n":
                self._pair(eqn, [(0, at) for at in in_doubt])
                continue
            if name in ("div", "mul"):
                self._pair(eqn, [(1 - at, at) for at in large])
            doubtful.update([result] if in_doubt or sensitive else ())
            steep.update([result] if large else ())

    def _pair(self, eqn: JaxprEqn, pairs: list[tuple[int, int]]) -> None:
        self.paired[eqn] = pairs
        self._exposed.update(variables(eqn.invars[at] for pair in pairs for at in pair))

    def _enter(self, eqn: JaxprEqn, backward_from: float) -> None:
        view, results, known = control(eqn), [var in self for var in eqn.outvars], None
        tests = [(view.test, [True])] if view.test else []
        while results != known:
            known = list(results)
            for body, own in (*((branch, results) for branch in view.branches), *tests):
                self._visit(body, own, backward_from)
            for source, result in view.threaded.items():
                results[result] |= bool(tests) or view.body.jaxpr.invars[source] in self
        self._exposed.update(variables(eqn.invars[: view.steering]))
        self._expose(view.inputs(eqn.invars)[view.carry], results)
        for body in view.branches:
            self._expose(view.inputs(eqn.invars), (var in self for var in body.jaxpr.invars))

    def _expose(self, atoms: Sequence[Atom], chosen: Iterable[bool]) -> None:
        self._exposed.update(variables(atom for atom, each in zip(atoms, chosen) if each))
