"""What the passes did to a step, beside what `jax.jit` makes of it."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from jaxfuse._jax.dispatch import Call, Program
from jaxfuse.context import Context, Finding, estimate_in
from jaxfuse.cost import Estimate
from jaxfuse.ir import inline_calls
from jaxfuse.ir.limits import out_of_reach
from jaxfuse.planner.plan import Plan, Turn
from jaxfuse.report.buffers import largest_buffers
from jaxfuse.report.data import Alternative, ReportData, section, side
from jaxfuse.report.gains import gains, highlights
from jaxfuse.report.html import as_html
from jaxfuse.report.plot import draw
from jaxfuse.report.text import as_text

# Raise it when a key of `to_dict()` goes or changes its meaning.
FORMAT_VERSION = 1


class Report:
    """What `explain` returns. Print it, or show it in a notebook."""

    def __init__(self, data: ReportData) -> None:
        self._data = data

    def __repr__(self) -> str:
        return as_text(self._data)

    def _repr_html_(self) -> str:
        return as_html(self._data)

    def to_dict(self) -> dict[str, Any]:
        """Everything in the report, uncut, as plain JSON with a `"version"`."""
        sides = {name: each.to_dict() for name, each in self._data.sides.items()}
        data = dataclasses.asdict(self._data)
        lists = {key: list(data[key]) for key in ("highlights", "in_reach")}
        return {"version": FORMAT_VERSION, "outcome": self._data.outcome, **data, **lists, **sides}

    def plot(self, ax: Any = None) -> Any:
        """Draws the estimated live memory under `jit` and `fuse`, and returns the matplotlib figure.

        Under a limit, it also draws what the other peaks in reach would cost.

        Args:
            ax: The axes to draw on. `None` makes a new figure.
        """
        return draw(self._data, ax)


def with_section(
    report: Report, name: str, findings: Sequence[Finding], highlights: Sequence[str] = ()
) -> Report:
    """`report` with findings that no pass made. They come first."""
    if not findings:
        return report
    data = report._data
    passes = [section(name, findings), *data.passes]
    return Report(
        dataclasses.replace(data, passes=passes, highlights=[*data.highlights, *highlights])
    )


def build_report(
    call: Call,
    program: Program,
    turns: Sequence[Turn],
    context: Context,
    in_reach: Sequence[Alternative] = (),
) -> Report:
    """Compiles `program`, and the original with the same arguments donated."""
    baseline = dataclasses.replace(call.program, donated=program.donated)
    estimates: list[Estimate] = []
    if not out_of_reach(program.jaxpr):
        steps = [(baseline.jaxpr, Plan()), *(turn.result for turn in turns if turn.result)]
        estimates = [
            estimate_in(context, inline_calls(j), plan.compiler_options) for j, plan in steps
        ]
    jit = side(call, baseline, context, estimates[0] if estimates else None)
    fuse = side(call, program, context, estimates[-1] if estimates else None)
    gained = gains(estimates, jit.figures, fuse.figures)
    sections = [
        section(turn.name, [*turn.findings, *itertools.islice(gained, bool(turn.result))])
        for turn in turns
    ]
    data = ReportData(
        function=call.name,
        platform=context.platform,
        devices=len(context.devices) if context.devices else None,
        jit=jit,
        fuse=fuse,
        passes=sections,
        estimated_largest_buffers=largest_buffers(estimates[-1], call.input_names)
        if estimates
        else [],
        highlights=highlights(turns, estimates),
        in_reach=in_reach,
    )
    return Report(data)
