"""Which outputs depend on which inputs, value by value, through loops and conditionals."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxfuse._jax import Atom
from jaxfuse.ir import control, form_of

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
    if form_of(eqn):
        through = functools.partial(propagate, follow=follow)
        return control(eqn).follow(marks, through, operator.or_, steered=not follow)
    if eqn.primitive.name == "optimization_barrier" and len(marks) == len(eqn.outvars):
        return marks
    return [_union([marks[i] for i in follow(eqn)] if follow else marks)] * len(eqn.outvars)
