"""The programs that are too large, too deep or too vague for any pass."""

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jaxfuse.ir.control_flow import bodies

MAX_EQUATIONS = 1_000_000
MAX_NESTING = 64
_Measure = tuple[int, int, bool]


def out_of_reach(jaxpr: ClosedJaxpr) -> str | None:
    """Why no pass can take this jaxpr, if so. A body that is called twice is read once."""
    count, depth, symbolic = _measure(jaxpr, 0, {})
    if depth > MAX_NESTING:
        return f"the program nests deeper than the limit of {MAX_NESTING} levels"
    if count > MAX_EQUATIONS:
        return f"the program has {count:,} equations, and the limit is {MAX_EQUATIONS:,}"
    return "the program has symbolic shapes" if symbolic else None


def _measure(body: ClosedJaxpr, level: int, measured: dict[Jaxpr, _Measure]) -> _Measure:
    """The number of equations, the depth, and whether a shape is symbolic."""
    if level > MAX_NESTING:
        return 0, 1, False
    if body.jaxpr not in measured:
        inner = [_measure(each, level + 1, measured) for eqn in body.eqns for each in bodies(eqn)]
        measured[body.jaxpr] = (
            len(body.eqns) + sum(count for count, _, _ in inner),
            max((depth + 1 for _, depth, _ in inner), default=0),
            any(symbolic for *_, symbolic in inner) or any(map(_has_symbolic_shape, body.eqns)),
        )
    return measured[body.jaxpr]


def _has_symbolic_shape(eqn: JaxprEqn) -> bool:
    shapes = (getattr(atom.aval, "shape", ()) for atom in (*eqn.invars, *eqn.outvars))
    return any(
        type(dim) is not int and jax.export.is_symbolic_dim(dim) for s in shapes for dim in s
    )
