"""One computation as a device gets it: calls opened up, shapes divided, and collectives added."""

import functools
import math
from collections.abc import Mapping, Sequence

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.analysis.purity import axes_of
from jaxfuse.analysis.shardings import Shardings, Spec, spec_of
from jaxfuse.analysis.zeros import find_constants, known_choice
from jaxfuse.cost.operations import Operation, Value, combine_last, scatters_into_zeros
from jaxfuse.cost.partitioning import Partition, partition, resharding, whole
from jaxfuse.cost.target import Target
from jaxfuse.cost.work import groups_of, reads_transposed, weighted_flops
from jaxfuse.ir import Control, Family, Form, bodies, control, form_of, is_inexact, nbytes, rule_for
from jaxfuse.ir.primitives import ALL_REDUCE, SCATTER

_VIEWS = frozenset({"optimization_barrier", "retype_varying", "stage"})


class Computation:
    """The operations of a jaxpr, in its order.

    Args:
        loop: The loop whose body this is. Its stacks are sliced and written in here.
    """

    def __init__(
        self, jaxpr: ClosedJaxpr, target: Target, shardings: Shardings, loop: Control | None = None
    ) -> None:
        self._target, self._shardings = target, shardings
        self._owner = 0
        self._resharded: dict[tuple[Value, Spec], Value] = {}
        self._factors: dict[tuple[Value, int], Value] = {}
        self._all_reduces: set[Operation] = set()
        self.operations: list[Operation] = []
        self.inputs = [self._value(var) for var in jaxpr.jaxpr.invars]
        given = list(self.inputs)
        for at in range(loop.carry.stop, len(given)) if loop else ():
            [given[at]] = self._add(None, Family.INDEXING, [given[at]], [given[at].atom])
        self.outputs = self._open(jaxpr, given, outermost=True)
        for at in range(loop.carried, len(self.outputs)) if loop else ():
            made = self.outputs[at]
            self._owner = made.producer.owner if made.producer else self._owner
            [self.outputs[at]] = self._add(None, Family.INDEXING, [made], [made.atom])

    def _value(self, atom: Atom, shards: int | None = None) -> Value:
        if self._target.host_bandwidth and _jax.is_on_host(atom.aval):
            return Value(0, atom)
        return Value(nbytes(atom) // (shards or self._shardings.shards(atom)), atom)

    def _widening(self, atom: Atom) -> int:
        """By how many times a narrow float grows when it is sent, or copied for a batch of products."""
        narrow = is_inexact(atom) and self._target.compiler.least_float_bytes
        return max(narrow // atom.aval.dtype.itemsize, 1) if narrow else 1

    def _as_factor(self, eqn: JaxprEqn, side: int, value: Value) -> Value:
        """An operand of a product, in the width, the layout and the copies that the product reads."""
        atom, compiler = eqn.invars[side], self._target.compiler
        turned = compiler.transposes_left_factor and not side and reads_transposed(eqn)
        batched = eqn.primitive.name == "dot_general" and eqn.params["dimension_numbers"][1][side]
        growth = self._widening(atom) if batched else 1
        is_masked = not side or (side == 1 and eqn.outvars[0].aval.ndim > eqn.invars[1].aval.ndim)
        growth *= groups_of(eqn) if is_masked else 1
        if growth == 1 and not turned:
            return value
        if (value, growth) not in self._factors:
            copy = Value(value.nbytes * growth, atom)
            [self._factors[value, growth]] = self._add(eqn, Family.INDEXING, [value], [copy])
        return self._factors[value, growth]

    def _add(
        self,
        eqn: JaxprEqn | None,
        family: Family,
        operands: list[Value],
        results: Sequence[Atom | Value],
    ) -> list[Value]:
        values = [each if isinstance(each, Value) else self._value(each) for each in results]
        operation = Operation(eqn, family, self._owner, operands, values)
        for value in values:
            value.producer = operation
        self.operations.append(operation)
        return list(values)

    def _open(self, jaxpr: ClosedJaxpr, given: list[Value], outermost: bool = False) -> list[Value]:
        values = dict(zip(jaxpr.jaxpr.invars, given))

        def read(atom: Atom) -> Value:
            known = values.get(atom) if isinstance(atom, Var) else None
            return known or self._value(atom)

        constants = functools.cache(lambda: find_constants(jaxpr, {}))
        for index, eqn in enumerate(jaxpr.eqns):
            if outermost:
                self._owner = index
            operands = [read(atom) for atom in eqn.invars]
            is_cond = form_of(eqn) is Form.COND
            may_fold = is_cond or (
                eqn.primitive.name == "select_n" and _reads_no_input(operands[0])
            )
            # XLA resolves a choice by a constant.
            if not may_fold or (chosen := known_choice(eqn, constants())) is None:
                results = self._run(eqn, operands)
            elif is_cond:
                results = self._open(bodies(eqn)[chosen], operands[1:])
            else:
                results = [operands[1 + chosen]]
            values.update(zip(eqn.outvars, results))
            for var, value in zip(eqn.outvars, results) if outermost else ():
                value.var = value.var or var
        return [read(atom) for atom in jaxpr.jaxpr.outvars]

    def _run(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        rule = rule_for(eqn)
        if rule.form:
            return self._run_control(control(eqn), operands)
        if eqn.primitive.name in _VIEWS:
            return self._through_barrier(eqn, operands)
        if rule.family is Family.PLACEMENT:
            return [self._as(operands[0], eqn.invars[0], self._shardings[eqn.outvars[0]], eqn)]
        if rule.family is Family.IDENTITY:
            return operands[:1]
        if eqn.primitive.name in ("add", "add_any") and (
            simpler := self._simplified(eqn, operands)
        ):
            return simpler
        plan = partition(eqn, self._shardings) if self._shardings and not rule.exchange else None
        if plan or rule.family is Family.CONTRACTION:
            return self._run_shared(eqn, operands, plan or whole(eqn))
        family = rule.family
        if eqn.primitive.name == "transpose" and not self._target.compiler.fuses_into_products:
            family = Family.INDEXING
        results = self._add(eqn, family, operands, eqn.outvars)
        self.operations[-1].flops = weighted_flops(eqn, self._target)
        if rule.exchange:
            sizes = self._shardings.axis_sizes
            share = rule.exchange.sent(math.prod(sizes.get(axis, 1) for axis in axes_of(eqn)))
            own = sum(value.nbytes * self._widening(value.atom) for value in operands)
            self.operations[-1].sent = share * own
            combine_last(self.operations, self._target.compiler.combined_bytes)
        return results

    def _simplified(self, eqn: JaxprEqn, terms: list[Value]) -> list[Value] | None:
        """A sum as XLA rewrites it. What it stood on is then unused, unless something else reads it."""
        first, second = (term.producer for term in terms)
        if terms[0].nbytes != terms[1].nbytes:
            return None
        for scatter, other in ((first, terms[1]), (second, terms[0])):
            if scatter and scatters_into_zeros(scatter):  # It scatters into the other term.
                operands = [other, *scatter.operands[1:]]
                return self._add(scatter.eqn, Family.UPDATE, operands, eqn.outvars)
        if first and second and first in self._all_reduces and second in self._all_reduces:
            shares = self._add(
                eqn, Family.ARITHMETIC, first.operands + second.operands, eqn.outvars
            )
            total = self._add(eqn, Family.OTHER, shares, eqn.outvars)
            self.operations[-1].sent = first.sent
            self._all_reduces.add(self.operations[-1])
            return total
        return None

    def _through_barrier(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        """Each value is stored, and where barriers order work, waits for the others."""
        if eqn.primitive.name != "optimization_barrier" or not self._target.compiler.keeps_fences:
            return operands
        if self._target.compiler.orders_by_barriers:
            return self._fenced(eqn, operands)
        return [self._fenced(eqn, [value])[0] for value in operands]

    def _fenced(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        copies = [Value(value.nbytes, value.atom) for value in operands]
        return self._add(eqn, Family.IDENTITY, operands, copies)

    def _run_control(self, view: Control, operands: list[Value]) -> list[Value]:
        eqn = view.eqn
        if view.form is Form.SHARD_MAP:
            return self._run_shard_map(view, operands)
        if view.form in (Form.COND, Form.SCAN, Form.WHILE):
            if self._shardings:
                operands[view.steering :] = self._as_body_takes(view, view.inputs(operands))
            stacks = view.split_results(eqn.outvars)[1] if view.is_loop else []
            operands += [self._add(eqn, Family.BROADCAST, [], [var])[0] for var in stacks]
            results = self._add(eqn, Family.OTHER, operands, eqn.outvars)
            self.operations[-1].view = view
            return results
        fences = view.form is Form.CHECKPOINT and eqn.params["differentiated"]
        if fences and eqn.params["prevent_cse"]:
            operands = self._fenced(eqn, operands)
        return self._open(view.body, operands)

    def _as_body_takes(self, view: Control, operands: list[Value]) -> list[Value]:
        wanted = [self._shardings[var] for var in view.body.jaxpr.invars]
        return [
            value if view.is_stacked_input(at) else self._as(value, atom, spec, view.eqn)
            for at, (value, atom, spec) in enumerate(
                zip(operands, view.inputs(view.eqn.invars), wanted)
            )
        ]

    def _run_shard_map(self, view: Control, operands: list[Value]) -> list[Value]:
        eqn, inputs = view.eqn, view.body.jaxpr.invars
        self._shardings.axis_sizes.update(eqn.params["mesh"].shape)
        for at, (atom, var) in enumerate(zip(eqn.invars, inputs)):
            manual = spec_of(eqn.params["in_specs"][at], len(getattr(var.aval, "shape", ())))
            automatic = self._shardings[var] or [()] * len(manual)
            wanted = tuple(first + second for first, second in zip(manual, automatic))
            operands[at] = self._as(operands[at], atom, wanted, eqn)
        return self._open(view.body, operands)

    def _as(self, value: Value, atom: Atom, wanted: Spec, eqn: JaxprEqn) -> Value:
        """The value of `atom`, split as wanted. XLA gathers a value once for all its readers."""
        growth, sent = resharding(self._shardings[atom], wanted, self._shardings)
        if not sent:
            return value
        if (value, wanted) not in self._resharded:
            grown = Value(value.nbytes * growth, atom)
            [self._resharded[value, wanted]] = self._add(eqn, Family.OTHER, [value], [grown])
            self.operations[-1].sent = sent * value.nbytes * self._widening(atom)
        return self._resharded[value, wanted]

    def _run_shared(self, eqn: JaxprEqn, operands: list[Value], plan: Partition) -> list[Value]:
        shardings, family = self._shardings, rule_for(eqn).family
        if family is Family.CONTRACTION:
            operands = [self._as_factor(eqn, side, value) for side, value in enumerate(operands)]
        operands = [self._as(*each, eqn) for each in zip(operands, eqn.invars, plan.operands)]
        counts = [
            shardings.count([axis for axes in spec for axis in axes]) for spec in plan.results
        ]
        made = [Value(nbytes(var) // count, var) for var, count in zip(eqn.outvars, counts)]
        results = self._add(eqn, family, operands, made)
        self.operations[-1].flops = weighted_flops(eqn, self._target) / plan.ways
        for at, (var, spec) in enumerate(zip(eqn.outvars, plan.results)):
            kept = {axis for axes in shardings[var] for axis in axes}
            scattered = shardings.count([axis for axis in plan.summed if axis in kept])
            merges = self._target.compiler.rewrites_sums
            scattered = scattered if merges else 1
            summed = shardings.count(plan.summed) // scattered
            share = SCATTER.sent(scattered) + ALL_REDUCE.sent(summed) / scattered
            gathered, moved = resharding(spec, shardings[var], shardings)
            if share := share + moved:
                reduced = Value(made[at].nbytes * gathered // scattered, var)
                [results[at]] = self._add(eqn, Family.OTHER, [made[at]], [reduced])
                self.operations[-1].sent = share * made[at].nbytes * self._widening(var)
                self._all_reduces.update(
                    self.operations[-1:] if merges and scattered == 1 < summed else ()
                )
            if results[at].nbytes != self._value(var).nbytes:
                [results[at]] = self._add(eqn, Family.ARITHMETIC, [results[at]], [var])
        return results


def _reads_no_input(value: Value, depth: int = 6) -> bool:
    """Whether a few operations make it of literals. Only then is it worth looking for constants."""
    if value.producer is None or not depth:
        return not isinstance(value.atom, Var)
    operands = value.producer.operands
    return bool(operands) and all(_reads_no_input(each, depth - 1) for each in operands)


def reused_outputs(computation: Computation, aliases: Mapping[int, int]) -> dict[Value, Value]:
    """For each output that takes the buffer of an input, that input."""
    return {computation.outputs[out]: computation.inputs[source] for source, out in aliases.items()}
