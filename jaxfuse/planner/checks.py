"""Checking what a pass returns, and keeping one that fails from harming the others."""

import contextlib
import warnings
from collections.abc import Iterator

from jax.extend.core import ClosedJaxpr

from jaxfuse import _jax
from jaxfuse.context import Finding
from jaxfuse.errors import JaxfuseError, JaxfuseWarning


@contextlib.contextmanager
def contained(name: str, strict: bool | None) -> Iterator[list[Finding]]:
    """Yields a list, which gets a finding if the block fails."""
    failure: list[Finding] = []
    try:
        yield failure
    except Exception as error:
        if strict is None:
            raise
        cause = f"{type(error).__name__}: {error}"
        if strict:
            raise JaxfuseError(f"{name} failed: {cause}") from error
        warnings.warn(f"{name} failed and was left out: {cause}", JaxfuseWarning, stacklevel=4)
        failure.append(Finding("failed", cause.splitlines()[0]))


def check_rewrite(jaxpr: ClosedJaxpr, original: ClosedJaxpr) -> None:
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
            if not _jax.same_type(old, new) or len(weak_types) > 1:
                raise TypeError(f"{side} {index} was {old!r}, but is now {new!r}")
    if lost := _jax.visible_effects(original) - _jax.visible_effects(jaxpr):
        raise TypeError(f"the jaxpr lost its effects {sorted(type(e).__name__ for e in lost)}")
