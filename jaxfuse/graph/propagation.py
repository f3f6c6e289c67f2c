"""Which outputs depend on which inputs, value by value, through loops and conditionals."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxfuse import compat
from jaxfuse.compat import Atom
from jaxfuse.graph.bodies import bodies

Follow = Callable[[JaxprEqn], Iterable[int]]


def propagate(jaxpr: ClosedJaxpr, marks: Sequence[int], follow: Follow | None = None) -> list[int]:
    """For each output, the union of the bit masks of the inputs that it depends on.

    `follow` narrows that to the operands that it names for each primitive, and leaves out what
    only steers a loop or a conditional.
    """
    marked = dict(zip(jaxpr.jaxpr.invars, marks, strict=True))

    def read(atoms: Sequence[Atom]) -> list[int]:
        return [marked.get(atom, 0) if isinstance(atom, Var) else 0 for atom in atoms]

    for eqn in jaxpr.eqns:
        marked.update(zip(eqn.outvars, _through_eqn(eqn, read(eqn.invars), follow)))
    return read(jaxpr.jaxpr.outvars)


def _union(marks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, marks, 0)


def _through_eqn(eqn: JaxprEqn, marks: list[int], follow: Follow | None) -> list[int]:
    inner, name, params = bodies(eqn), eqn.primitive.name, eqn.params
    if name == "optimization_barrier" and len(marks) == len(eqn.outvars):
        return marks
    if not inner:
        return [_union([marks[i] for i in follow(eqn)] if follow else marks)] * len(eqn.outvars)
    if name == "cond":
        branches = [propagate(branch, marks[1:], follow) for branch in inner]
        return [_union(each) | (0 if follow else marks[0]) for each in zip(*branches)]
    if name == "scan":
        return _through_loop(inner[0], marks, *compat.scan_counts(eqn), follow)
    if name == "while":
        tested, consts = params["cond_nconsts"], params["body_nconsts"]
        carry = _through_loop(
            params["body_jaxpr"], marks[tested:], consts, len(eqn.outvars), follow
        )
        [trips] = [0] if follow else propagate(params["cond_jaxpr"], marks[:tested] + carry)
        return [mark | trips for mark in carry]
    return propagate(inner[0], marks, follow)


def _through_loop(
    body: ClosedJaxpr, marks: list[int], consts: int, carried: int, follow: Follow | None
) -> list[int]:
    carry = slice(consts, consts + carried)
    while True:
        results = propagate(body, marks, follow)
        grown = [old | new for old, new in zip(marks[carry], results)]
        if grown == marks[carry]:
            return grown + results[carried:]
        marks = marks[: carry.start] + grown + marks[carry.stop :]
