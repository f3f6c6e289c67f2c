"""What each pass gained by the estimate, as far as the compiled programs bear that out."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from jaxfuse.arguments import format_bytes
from jaxfuse.context import Finding
from jaxfuse.cost import Estimate
from jaxfuse.cost.compiled import Figures
from jaxfuse.planner.plan import Turn

# Ratios of peaks that differ by so little are the same, and by so much are far apart.
_SAME, _FAR = 0.01, 0.15
_HIGHLIGHTS = 3


def gains(
    estimates: Sequence[Estimate], jit: Figures | None, fuse: Figures | None
) -> Iterator[Finding]:
    """One finding for each estimate after the first, which is that of `jit`'s program."""
    compiled = fuse.peak_bytes / max(jit.peak_bytes, 1) if jit and fuse else None
    whole = _ratio(estimates[-1].peak_bytes, estimates[0].peak_bytes) if estimates else 1
    for before, after in pairwise(estimates):
        time = f"estimated to take {_ratio(after.seconds, before.seconds):.2f}x the time"
        peak = _ratio(after.peak_bytes, before.peak_bytes)
        memory = f", in {peak:.2f}x the peak"
        if compiled is not None and compiled > 1 - _SAME:
            if peak < 1 - _SAME or compiled > 1 + _SAME:
                memory = f". No memory is saved: the compiled peak is {compiled:.2f}x jit's"
        elif compiled is not None and compiled > whole + _FAR:
            memory += f". The compiled programs show less: {compiled:.2f}x for all passes together"
        yield Finding("applied", time + memory)


def highlights(turns: Sequence[Turn], estimates: Sequence[Estimate]) -> list[str]:
    """The few passes that changed the most, the largest change first."""
    found = []
    for turn, (before, after) in zip((t for t in turns if t.result), pairwise(estimates)):
        name, findings = turn.name, turn.findings
        saved, time = before.peak_bytes - after.peak_bytes, _ratio(after.seconds, before.seconds)
        weight = max(saved / max(estimates[0].peak_bytes, 1), 1 - time)
        if weight > _SAME and (applied := [each for each in findings if each.kind == "applied"]):
            gain = f"{format_bytes(saved)} less in " if saved > 0 else ""
            found.append(
                (weight, f"{name}, {gain}{time:.2f}x the time (estimated): {applied[0].message}")
            )
    return [text for _, text in sorted(found, reverse=True)[:_HIGHLIGHTS]]


def _ratio(after: float, before: float) -> float:
    return after / before if before else 1.0
