"""Running passes in order, so that one that fails harms no other."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfuse import compat
from jaxfuse.context import Context, Finding, Pass
from jaxfuse.errors import JaxfuseError, JaxfuseWarning
from jaxfuse.graph import bodies, inline_calls
from jaxfuse.graph.convolutions import with_fast_convolutions

MAX_EQUATIONS = 1_000_000
MAX_NESTING = 64


@dataclasses.dataclass(frozen=True)
class Rewritten:
    """A jaxpr after some passes, with what they asked for and, by pass, what they reported."""

    jaxpr: ClosedJaxpr
    compiler_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    findings: tuple[tuple[str, tuple[Finding, ...]], ...] = ()

    def noting(self, name: str, findings: Iterable[Finding]) -> "Rewritten":
        return dataclasses.replace(self, findings=(*self.findings, (name, tuple(findings))))

    def passes_that(self, kind: str) -> list[str]:
        return [name for name, found in self.findings if any(f.kind == kind for f in found)]


def run_passes(
    start: Rewritten, passes: Iterable[Pass], context: Context, strict: bool
) -> Rewritten:
    """If no pass changes the jaxpr, the result holds the very same one."""
    if not (passes := tuple(passes)):
        return start
    if reason := out_of_reach(start.jaxpr):
        for each in passes:
            start = start.noting(type(each).__name__, [Finding("declined", reason)])
        return start
    flat = compat.without_dead_code(inline_calls(start.jaxpr))
    state = dataclasses.replace(start, jaxpr=flat)
    for each in passes:
        state = _run_pass(state, each, context, strict)
    if state.jaxpr is flat:
        return dataclasses.replace(state, jaxpr=start.jaxpr)
    if context.platform == "cpu":
        return dataclasses.replace(state, jaxpr=with_fast_convolutions(state.jaxpr))
    return state


def _run_pass(state: Rewritten, each: Pass, context: Context, strict: bool) -> Rewritten:
    name = type(each).__name__
    context = dataclasses.replace(context, compiler_options={}, findings=[])
    try:
        jaxpr = each.run(state.jaxpr, context)
        if jaxpr is not state.jaxpr:
            _check(jaxpr, state.jaxpr)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        if strict:
            raise JaxfuseError(f"{name} failed: {cause}") from error
        warnings.warn(f"{name} failed and was left out: {cause}", JaxfuseWarning, stacklevel=2)
        return state.noting(name, [Finding("failed", cause.splitlines()[0])])
    options = {**state.compiler_options, **context.compiler_options}
    return Rewritten(jaxpr, options, state.findings).noting(name, context.findings)


def _check(jaxpr: ClosedJaxpr, original: ClosedJaxpr) -> None:
    if not isinstance(jaxpr, ClosedJaxpr):
        raise TypeError(f"run must return a ClosedJaxpr, but returned {type(jaxpr).__name__}")
    sides = {
        "input": (original.in_avals, jaxpr.in_avals),
        "output": (original.out_avals, jaxpr.out_avals),
    }
    for side, (before, after) in sides.items():
        if len(before) != len(after):
            raise TypeError(f"the jaxpr had {len(before)} {side}s, but now has {len(after)}")
        for index, (old, new) in enumerate(zip(before, after)):
            weak_types = {getattr(aval, "weak_type", False) for aval in (old, new)}
            if not compat.same_type(old, new) or len(weak_types) > 1:
                raise TypeError(f"{side} {index} was {old!r}, but is now {new!r}")
    if lost := compat.visible_effects(original) - compat.visible_effects(jaxpr):
        raise TypeError(f"the jaxpr lost its effects {sorted(type(e).__name__ for e in lost)}")
    compat.check_types(jaxpr)


def out_of_reach(jaxpr: ClosedJaxpr) -> str | None:
    """Why no pass can take this jaxpr, if so. A body that is called twice is read once."""
    count, depth, symbolic = _measure(jaxpr, 0, {})
    if depth > MAX_NESTING:
        return f"the program nests deeper than the limit of {MAX_NESTING} levels"
    if count > MAX_EQUATIONS:
        return f"the program has {count:,} equations, and the limit is {MAX_EQUATIONS:,}"
    return "the program has symbolic shapes" if symbolic else None


def _measure(body: ClosedJaxpr, level: int, measured: dict[Any, Any]) -> tuple[int, int, bool]:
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
