"""Where two copies of a value would meet, though the program may rely on their being equal.

s = a @ b.T;  m = reduce_max s          m = reduce_max (a @ b.T)
d = sqrt (m - s)                  ->    d = sqrt (m - a @ b.T)      NaN, if the copies round apart

Each copy is followed through all that reads it. Two must not both reach a sensitive use. A copy is
lost only in a sum of cotangents, or in a second product that blends: the first may pick an entry.
"""

import dataclasses
import functools
import heapq
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.analysis import sensitivity
from jaxfuse.analysis.sensitivity import COMPARISONS, Exposure, Surroundings
from jaxfuse.analysis.zeros import uniform_value
from jaxfuse.ir import Family, Graph, bodies, control, is_inexact, reachable, rule_for
from jaxfuse.ir.inlining import copy_into

_MOVING = Family.IDENTITY, Family.RESHAPE, Family.PLACEMENT, Family.BROADCAST, Family.INDEXING
_EXACT = frozenset({"abs", "clamp", "max", "min", "neg", "reduce_max", "reduce_min", "select_n"})
_EXPONENTIALS = frozenset({"exp", "exp2", "logistic"})
# These keep the relative error of positive operands small, and the result positive.
_KEEP_POSITIVE = frozenset({"abs", "add", "add_any", "div", "max", "min", "mul", "integer_pow"})
_KEEP_POSITIVE |= {"convert_element_type", "cumsum", "reduce_max", "reduce_min", "reduce_sum"}
_KEEP_POSITIVE |= {"psum", "psum_invariant", "rsqrt", "sqrt"}
# And these are steep, or jump, only at zero or below.
_SAFE_IF_POSITIVE = frozenset(
    {"abs", "div", "integer_pow", "log", "log1p", "rsqrt", "sign", "sqrt"}
)


@dataclasses.dataclass(frozen=True)
class Run:
    """Equations of a graph that run once more.

    Attributes:
        steps: Each one's position, and for each operand the step that it comes from, if any.
        yields: The values that the rest of the graph gets from a step.
        absent: The equations that don't: they read the first copies, or don't run where they stand.
    """

    steps: Sequence[tuple[int, Sequence[int | None]]]
    yields: Mapping[Var, int]
    absent: Collection[int]

    @classmethod
    def of(
        cls, graph: Graph, repeated: Iterable[int], needed: Iterable[Var], absent: Iterable[int]
    ) -> "Run":
        """Makes what it can of `needed` again, for all equations but the `absent` ones."""
        numbers = {index: number for number, index in enumerate(repeated)}
        step_of = lambda atom: numbers.get(graph.producer_of(atom))  # type: ignore[arg-type]
        steps = [(index, list(map(step_of, graph.eqns[index].invars))) for index in numbers]
        yields = {var: step for var in needed if (step := step_of(var)) is not None}
        return cls(steps, yields, {*absent})

    @property
    def repeats_itself(self) -> bool:
        return len(dict(self.steps)) < len(self.steps)


@dataclasses.dataclass(frozen=True)
class Tie:
    """Two copies of a value reach the `test`, which is the equation `at` or lies inside it.

    Attributes:
        between: The equations outside the run by which one gets there.
        through: Those of the run that hand the other on.
    """

    test: JaxprEqn
    at: int
    between: frozenset[int]
    through: frozenset[int]

    def __str__(self) -> str:
        return (
            "a value would meet one of its own entries that was computed again, and so may round "
            "otherwise"
        )


class Ties:
    """Tells which runs a graph allows. From `backward_from` on, it is part of the backward pass."""

    def __init__(
        self, graph: Graph, surroundings: Surroundings, backward_from: float = math.inf
    ) -> None:
        self.graph, self.surroundings = graph, surroundings
        self.backward_from = 0 if surroundings.backward else backward_from
        self.graph_of = functools.cache(Graph)
        self._uses: dict[tuple[Graph, JaxprEqn, bool], _Use] = {}

    @classmethod
    def across(cls, graph: Graph, writer: int, reader: int) -> "Ties":
        """Of one equation's body, and then that of its backward twin, which reads its results."""
        first, second = (graph.eqns[index] for index in (writer, reader))
        [body], [later] = bodies(first), bodies(second)
        inside = dict(zip(first.outvars, body.jaxpr.outvars))
        own = [Var(var.aval) for var in later.jaxpr.invars]
        pairs = zip(second.invars, own)
        operands = [inside.get(x, var) if isinstance(x, Var) else var for x, var in pairs]
        copy_into(eqns := list(body.eqns), later, operands)
        joined = _jax.detached(body, eqns, [*body.jaxpr.invars, *own], [])
        return cls(Graph(joined), Surroundings(), len(body.eqns))

    @functools.cached_property
    def exposure(self) -> Exposure:
        return Exposure(self.graph.jaxpr, self.surroundings, self.backward_from)

    def around(self, results: Iterable[Atom], parent: JaxprEqn | None = None) -> Surroundings:
        """Those of a part of the graph that has these results, or of a body of `parent`."""
        backward = self.surroundings.backward
        return Surroundings(
            [atom in self.exposure for atom in results],
            sensitivity.is_backward(parent, backward) if parent else backward,
            self.surroundings.nested,
        )

    def use(self, graph: Graph, eqn: JaxprEqn, backward: bool) -> "_Use":
        if (key := (graph, eqn, backward)) not in self._uses:
            self._uses[key] = _Use(self, graph, eqn, backward)
        return self._uses[key]

    def broken_by(self, run: Run) -> Iterator[Tie]:
        return _Follower(self, run).ties() if run.steps else iter(())


class _Origin(NamedTuple):
    """The copies that a value's last bits may come from, with a bit for each.

    Attributes:
        direct: Those that no product has blended on the way.
        blended: Those that one has.
        positive: Whether it is made of exponentials, so that its error is small beside itself.
    """

    direct: int = 0
    blended: int = 0
    positive: bool = False

    @property
    def copies(self) -> int:
        return self.direct | self.blended

    def join(self, other: "_Origin") -> "_Origin":
        return _joined((self, other))


_NOTHING, _POSITIVE = _Origin(), _Origin(positive=True)


def _joined(origins: Iterable[_Origin]) -> _Origin:
    direct, blended, positive = _POSITIVE
    for each in origins:
        direct, blended, positive = direct | each[0], blended | each[1], positive & each[2]
    return _Origin(direct, blended, positive)


class _Use:
    """What an equation does with the last bits of its operands. All runs of a graph share this."""

    def __init__(self, ties: Ties, graph: Graph, eqn: JaxprEqn, backward: bool) -> None:
        self.eqn, self.backward, self.rule = eqn, backward, rule_for(eqn)
        self.loses_copies = sensitivity.sums_cotangents(eqn, backward)
        self.loses_copies |= sensitivity.sums_a_gradient(graph, eqn)
        self.operands = () if self.loses_copies else eqn.invars
        self.constants = [_constant(graph, atom) for atom in self.operands]
        # The equation that makes each operand, and as which result. -1 if its bits don't matter.
        makers = (graph.producer.get(x, -1) if x in ties.exposure else -1 for x in self.operands)
        self.makers = [
            (at, graph.eqns[at].outvars.index(atom) if at >= 0 else 0)
            for at, atom in zip(makers, self.operands)
        ]
        self.sensitive = sensitivity.sensitive_operands(eqn, ties.surroundings.nested)
        self.paired = ties.exposure.paired.get(eqn, ())
        self.compares_with_zero = _compares_with_zero(eqn)
        self.is_safe_if_positive = (
            self.compares_with_zero or eqn.primitive.name in _SAFE_IF_POSITIVE
        )
        is_product = self.rule.family is Family.CONTRACTION
        self.blends = is_product and not any(_is_mask(graph, x) for x in eqn.invars)
        self.positive_with = _positive_with(eqn)


class _Follower:
    """Looks only at the exposed values that a second copy reaches, and at what they meet."""

    def __init__(self, ties: Ties, run: Run) -> None:
        self._ties, self._graph, self._exposure, self._run = ties, ties.graph, ties.exposure, run
        times = Counter(index for index, _ in run.steps if _rounds(ties.graph.eqns[index]))
        # The graph's own copies have the lowest bits, and each repetition as many more.
        self._places = {index: place for place, index in enumerate(times)}
        self._copies, self._first = 1 + max(times.values(), default=0), min(times, default=0)
        self._outside: dict[int, list[_Origin]] = {}
        self._inside: list[list[_Origin]] = []
        self._found: list[tuple[JaxprEqn, int, int]] = []
        self._at = 0

    def ties(self) -> Iterator[Tie]:
        graph, run, seen = self._graph, self._run, Counter[int]()
        for index, sources in run.steps if self._places else ():
            seen[index] += 1
            pairs = zip(graph.eqns[index].invars, sources)
            operands = [self._read(x) if n is None else self._of(x, n) for x, n in pairs]
            self._inside.append(self._results(index, operands, seen[index]))
            yield from self._reported()
        pending = self._readers(run.yields if self._places else ())
        heapq.heapify(pending)
        followed = set(pending)
        while pending:
            self._evaluate(index := heapq.heappop(pending))
            yield from self._reported()
            results = zip(graph.eqns[index].outvars, self._outside[index])
            own = [var for var, origin in results if origin.copies >> len(self._places)]
            for reader in set(self._readers(own)) - followed:
                followed.add(reader)
                heapq.heappush(pending, reader)
        if self._places:
            self._check_results()
            yield from self._reported()

    def _check_results(self) -> None:
        """Those of a body may meet outside it."""
        pairs = zip(self._graph.outvars, self._ties.surroundings.exposed)
        exposed = [atom for atom, is_exposed in pairs if is_exposed]
        together = _joined(self._read(x, True) for x in exposed)
        if met := self._met(together, together):
            last = max(self._graph.producers(exposed))
            self._found.append((self._graph.eqns[last], last, met))

    def _readers(self, values: Iterable[Var]) -> list[int]:
        exposed = (var for var in values if var in self._exposure)
        readers = {index for var in exposed for index in self._graph.consumers(var)}
        return [index for index in readers if index not in self._run.absent]

    def _of(self, var: Var, step: int) -> _Origin:
        return self._inside[step][self._graph.eqns[self._run.steps[step][0]].outvars.index(var)]

    def _read(self, atom: Atom, is_reader: bool = False) -> _Origin:
        """What the graph's own equations make of it, unless the run yields it."""
        if (
            atom not in self._exposure
            or (index := self._graph.producer.get(atom, -1)) < self._first
        ):
            return _constant(self._graph, atom)
        if is_reader and (step := self._run.yields.get(atom, math.inf)) < len(self._inside):
            return self._of(atom, int(step))
        self._evaluate(index)
        return self._outside[index][self._graph.eqns[index].outvars.index(atom)]

    def _use(self, index: int) -> _Use:
        graph, ties = self._graph, self._ties
        return ties.use(graph, graph.eqns[index], index >= ties.backward_from)

    def _evaluate(self, index: int) -> None:
        """Depth first, with a stack of its own, since a step is deeper than Python's."""
        known, run, pending = self._outside, self._run, [index]
        while pending:
            if (at := pending[-1]) in known:
                pending.pop()
                continue
            use, given, is_reader = self._use(at), [], at not in run.absent
            for atom, constant, (maker, result) in zip(use.operands, use.constants, use.makers):
                if maker < self._first:
                    given.append(constant)
                elif is_reader and run.yields.get(atom, math.inf) < len(self._inside):
                    given.append(self._of(atom, run.yields[atom]))
                elif maker in known:
                    given.append(known[maker][result])
                else:
                    pending.append(maker)
            if len(given) == len(use.operands):
                known[pending.pop()] = self._results(at, given, 0)

    def _results(self, index: int, operands: list[_Origin], copy: int) -> list[_Origin]:
        self._at = index
        results = self._apply(self._use(index), operands)
        if index not in self._places:
            return results
        bit = 1 << (copy * len(self._places) + self._places[index])
        return [each._replace(direct=each.direct | bit) for each in results]

    def _apply(self, use: _Use, operands: list[_Origin]) -> list[_Origin]:
        if use.loses_copies:
            return [_NOTHING]
        direct, blended, all_positive = _joined(operands)
        if (direct | blended) >> len(self._places):
            self._check(use, operands)
        if use.compares_with_zero and all_positive:
            return [_NOTHING]  # All copies give the same answer.
        if use.rule.form:
            backward = sensitivity.is_backward(use.eqn, use.backward)
            through = functools.partial(self._through, backward)
            return control(use.eqn).follow(operands, through, _Origin.join)
        if use.blends:
            direct, blended = 0, direct
        positive = use.positive_with is not None and _joined(operands[use.positive_with]).positive
        return [_Origin(direct, blended, positive)] * len(use.eqn.outvars)

    def _through(self, backward: bool, body: ClosedJaxpr, given: list[_Origin]) -> list[_Origin]:
        graph, known = self._ties.graph_of(body), dict(zip(body.jaxpr.invars, given))
        for eqn in body.eqns:
            use = self._ties.use(graph, eqn, backward)
            pairs = zip(use.operands, use.constants)
            operands = [known.get(x, own) if isinstance(x, Var) else own for x, own in pairs]
            known.update(zip(eqn.outvars, self._apply(use, operands)))
        read = lambda x: known[x] if isinstance(x, Var) and x in known else _constant(graph, x)
        return list(map(read, body.jaxpr.outvars))

    def _check(self, use: _Use, operands: list[_Origin]) -> None:
        together = _joined(operands[at] for at in use.sensitive)
        met = 0 if together.positive and use.is_safe_if_positive else self._met(together, together)
        for check, steep in use.paired:
            met |= 0 if operands[steep].positive else self._met(operands[check], operands[steep])
        if met:
            self._found.append((use.eqn, self._at, met))

    def _met(self, first: _Origin, second: _Origin) -> int:
        """The values of which the two hold different copies, as the lowest bits."""
        met = 0
        for copy in range(self._copies if first.copies and second.copies else 0):
            others = (self._copy(second, n) for n in range(self._copies) if n != copy)
            met |= self._copy(first, copy) & functools.reduce(int.__or__, others)
        return met

    def _copy(self, origin: _Origin, number: int) -> int:
        width = len(self._places)
        return origin.copies >> (number * width) & ((1 << width) - 1)

    def _reported(self) -> Iterator[Tie]:
        while self._found:
            test, at, met = self._found.pop(0)
            known = self._outside.keys() | dict(self._run.steps[: len(self._inside)]).keys()
            earlier = lambda index, known=known: known.intersection(self._graph.predecessors[index])
            before = reachable([at], earlier) - {at}
            outside = before & self._outside.keys()
            between = frozenset({i for i in outside for x in self._outside[i] if x.copies & met})
            handed = (var for var, step in self._run.yields.items() if step < len(self._inside))
            through = frozenset(before.intersection(self._graph.producers(handed)))
            yield Tie(test, at, between, through)


def _rounds(eqn: JaxprEqn) -> bool:
    """Whether two runs on the same bits may differ. XLA fuses, and so rounds, each as it likes."""
    exact = rule_for(eqn).family in _MOVING or eqn.primitive.name in _EXACT
    return not exact and any(map(is_inexact, (*eqn.invars, *eqn.outvars)))


def _constant(graph: Graph, atom: Atom) -> _Origin:
    value = uniform_value(graph, atom)
    return _NOTHING if value is None or np.iscomplexobj(value) or not value >= 0 else _POSITIVE


def _positive_with(eqn: JaxprEqn) -> slice | None:
    """The operands that make the result positive, if all of them are."""
    name, rule = eqn.primitive.name, rule_for(eqn)
    if rule.linear and (name == "select_n" or rule.family in _MOVING):
        return rule.linear
    if name in _KEEP_POSITIVE:
        return slice(None)
    return slice(0) if name in _EXPONENTIALS else None


def _compares_with_zero(eqn: JaxprEqn) -> bool:
    is_zero = lambda x: isinstance(x, Literal) and not np.any(x.val)
    return eqn.primitive.name in COMPARISONS and any(map(is_zero, eqn.invars))


def _is_mask(graph: Graph, atom: Atom) -> bool:
    """Whether it holds bools or integers, as floats too. A product with it may only pick."""

    def moves_floats(eqn: JaxprEqn) -> bool:
        moves = rule_for(eqn).keeps_values or rule_for(eqn).family in _MOVING
        return moves and bool(eqn.invars) and is_inexact(eqn.outvars[0])

    return not is_inexact(graph.origin(atom, moves_floats))
