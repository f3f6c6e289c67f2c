"""Planning: which values of a body can stay as one share for each device, where XLA would add them up."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom, AxisName
from jaxfuse.analysis.dimensions import axis_rules_of, can_cut
from jaxfuse.analysis.numbers import has_short_range, is_exact_cast, is_finite, keeps_range
from jaxfuse.analysis.shardings import Shardings
from jaxfuse.analysis.zeros import is_nonzero, is_zero
from jaxfuse.ir import Form, Graph, control, form_of, is_array, is_inexact, nbytes, rule_for
from jaxfuse.ir.axis_rules import AxisRule, Partial
from jaxfuse.transforms.coalesce_collectives import digits
from jaxfuse.transforms.coalesce_collectives.routes import ADDITIONS, count_uses


@dataclasses.dataclass(frozen=True)
class Step:
    """How an equation yields shares: as a sum over sharded rows, from shares, or from its body.

    Attributes:
        linear: The operands that it takes as shares.
    """

    linear: Collection[int] = ()
    rule: AxisRule | None = None
    inner: "Shares | None" = None


class Shares:
    """The values of one body that are sums over the mesh `axes`, or linear in such sums or in `given`."""

    def __init__(
        self,
        graph: Graph,
        shardings: Shardings,
        axes: tuple[AxisName, ...],
        given: Iterable[Var] = (),
        is_backward: bool = False,
    ) -> None:
        self.graph, self.axes, self._shardings = graph, axes, shardings
        self._uses = count_uses(graph)
        self._held = {var for var in given if self._can_split(var)}
        self._is_backward = is_backward
        # The sign with which sums enter a value: 0 if none does, and `None` if it isn't known.
        self._signs: dict[Var, int | None] = dict.fromkeys(self._held, 0)
        self._refusals: dict[int, str] = {}
        self.steps: dict[int, Step] = {}
        for index, eqn in enumerate(graph.eqns):
            if not (found := self._step(eqn)):
                continue
            step, results = found
            if reason := self._may_lose_digits(eqn, step):
                self._refusals[index] = reason
                continue
            self.steps[index] = step
            self._held.update(filter(self._can_split, results))
            self._signs.update({var: self._sign(eqn, step, var) for var in results})

    def holds(self, atom: Atom) -> bool:
        """A value that something else reads too would have to be added up anyway."""
        return isinstance(atom, Var) and atom in self._held and self._uses[atom] == 1

    def behind(self, results: Iterable[Atom]) -> set[Var]:
        """The values that must be shares for these to be."""
        found, pending = set[Var](), list(results)
        while pending:
            if self.holds(var := pending.pop()):
                found.add(var)
                if (index := self.graph.producer.get(var)) is not None:
                    operands = self.graph.eqns[index].invars
                    pending += [operands[at] for at in self.steps[index].linear]
        return found

    def why_added_up(self, index: int) -> str | None:
        """Why the shares that this equation yields must be added up, if that is for their digits."""
        later = sorted(self._refusals.keys() & self.graph.descendants([index]))
        return self._refusals[later[0]] if later else None

    def unsent_bytes(self, values: Iterable[Var]) -> int:
        """Those of the sums among them that no device sends any more."""
        made = ((var, self.steps.get(self.graph.producer.get(var, -1))) for var in values)
        return sum(nbytes(var) for var, step in made if step and (step.rule or step.inner))

    def term_types(self, values: Iterable[Var]) -> Iterator[Any]:
        """The types in which those sums were sent, and those of any other term that is added in."""
        for var in values:
            if (index := self.graph.producer.get(var)) is None:
                continue
            eqn, step = self.graph.eqns[index], self.steps[index]
            terms = (eqn.invars[at] for at in step.linear)
            yield from (
                x.aval.dtype for x in terms if not self.holds(x) and not is_zero(self.graph, x)
            )
            if step.rule:
                yield var.aval.dtype
            if inner := step.inner:
                yield from inner.term_types(
                    inner.behind([inner.graph.outvars[eqn.outvars.index(var)]])
                )

    def _can_split(self, var: Var) -> bool:
        """A share in a type of small range may be infinite where the sum isn't."""
        if not is_array(var) or not jnp.issubdtype(var.aval.dtype, jnp.number):
            return False
        short = has_short_range(var.aval.dtype)
        return not short and all({*own}.isdisjoint(self.axes) for own in self._shardings[var])

    def _step(self, eqn: JaxprEqn) -> tuple[Step, Collection[Var]] | None:
        if eqn.effects or not _jax.is_plain(eqn) or not can_cut(eqn):
            return None
        if form_of(eqn) in (Form.SCAN, Form.CHECKPOINT):
            view = control(eqn)
            inner = Shares(Graph(view.body), self._shardings, self.axes, (), self._transposes(eqn))
            results = [*zip(eqn.outvars, inner.graph.outvars)][view.carried :]
            return Step(inner=inner), [var for var, own in results if inner.holds(own)]
        if rule := next(self._sums(eqn), None):
            linear = [at for at, part in enumerate(rule.operands) if part is Partial.SUM]
            step = Step(linear, rule)
        elif any(map(self.holds, eqn.invars)):
            step = Step(self._linear(eqn))
        else:
            return None
        terms = [eqn.invars[at] for at in step.linear]
        if not (rule or any(map(self.holds, terms))) or not all(map(is_array, terms)):
            return None
        return step, eqn.outvars

    def _transposes(self, eqn: JaxprEqn) -> bool:
        return self._is_backward or _jax.is_backward(eqn)

    def _may_lose_digits(self, eqn: JaxprEqn, step: Step) -> str | None:
        if step.inner or not is_inexact(eqn.outvars[0]) or digits.joins_cotangents(eqn):
            return None
        if eqn.primitive.name == "convert_element_type" and not is_exact_cast(eqn):
            return None if keeps_range(eqn) and self._transposes(eqn) else digits.ROUNDED
        terms = (eqn.invars[at] for at in step.linear)
        if not all(self.holds(term) or is_zero(self.graph, term) for term in terms):
            return digits.OTHER_TERM
        signs = self._term_signs(eqn, step)
        if eqn.primitive.name in ADDITIONS and len(signs) > 1 and {*signs} not in ({1}, {-1}):
            return digits.OPPOSITE_TERMS
        return None

    def _term_signs(self, eqn: JaxprEqn, step: Step) -> list[int | None]:
        """Those with which the equation takes its operands that hold sums."""
        signs: list[int | None] = []
        for at in step.linear:
            if self.holds(term := eqn.invars[at]) and (own := self._signs[term]) != 0:
                factor = digits.sign_of_step(self.graph, eqn, at)
                signs.append(own and factor and own * factor)
        return signs

    def _sign(self, eqn: JaxprEqn, step: Step, result: Var) -> int | None:
        if step.inner:
            return step.inner._signs[step.inner.graph.outvars[eqn.outvars.index(result)]]
        signs = {*self._term_signs(eqn, step), *[1] * bool(step.rule)}
        if signs and (self._transposes(eqn) or digits.joins_cotangents(eqn)):
            return 1  # A gradient is one term, whatever its parts.
        return None if len(signs) > 1 else next(iter(signs), 0)

    def _sums(self, eqn: JaxprEqn) -> Iterator[AxisRule]:
        for rule in axis_rules_of(eqn):
            rows = [(atom, at) for atom, at in zip(eqn.invars, rule.operands) if type(at) is int]
            is_split = any(self._shardings.along(*each) == self.axes for each in rows)
            divides = all(
                atom.aval.shape[at] % self.count == 0 < atom.aval.size for atom, at in rows
            )
            if rule.results == (Partial.SUM,) and is_split and divides:
                yield rule

    @functools.cached_property
    def count(self) -> int:
        return self._shardings.count(self.axes)

    def _linear(self, eqn: JaxprEqn) -> Collection[int]:
        name, own = eqn.primitive.name, rule_for(eqn)
        if name in ("mul", "div"):
            # Zero times infinity is NaN, and one share may be zero where the sum isn't.
            at = 0 if name == "div" or self.holds(eqn.invars[0]) else 1
            scale = eqn.invars[1 - at]
            divides = is_inexact(scale) and is_nonzero(self.graph, scale)
            return [at] if is_finite(self.graph, scale) and (name == "mul" or divides) else []
        if name == "convert_element_type":
            is_float = (
                jnp.issubdtype(x.aval.dtype, jnp.floating) for x in (*eqn.invars, *eqn.outvars)
            )
            return [0] if all(is_float) else []
        if name == "sharding_constraint":
            return [0]
        # A gather may fill in a constant, which each share would get.
        if own.linear is None or own.rounds or own.exchange or name in ("gather", "pvary"):
            return []
        # Narrow shares are held in float32, which these can't take in place of their own type.
        first = eqn.invars[0]
        if "scatter" in name and is_inexact(first) and first.aval.dtype.itemsize < 4:
            return []
        return range(len(eqn.invars))[own.linear]
