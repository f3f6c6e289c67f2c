"""What a report holds, as plain data."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxfuse import compat
from jaxfuse.arguments import format_bytes, format_flops
from jaxfuse.context import Finding
from jaxfuse.graph import Graph, Timeline, bodies, inline_calls, total_flops
from jaxfuse.pipeline import out_of_reach
from jaxfuse.report.buffers import Buffer
from jaxfuse.report.hlo import Figures, read_figures
from jaxfuse.report.locations import describe_line

_CURVE_POINTS = 400


@dataclasses.dataclass(frozen=True)
class Entry:
    """Findings with one message, and the user's lines that they came from."""

    kind: str
    message: str
    count: int
    lines: list[str]
    hint: str | None


@dataclasses.dataclass(frozen=True)
class Section:
    name: str
    entries: list[Entry]


@dataclasses.dataclass(frozen=True)
class Side(Figures):
    """The program under `jit`, or under `fuse`."""

    flops: int
    estimated_live_bytes: list[int]


@dataclasses.dataclass(frozen=True)
class ReportData:
    function: str
    platform: str
    devices: int | None
    jit: Side
    fuse: Side
    passes: list[Section]
    estimated_largest_buffers: list[Buffer]

    @property
    def title(self) -> str:
        several = f", each of {self.devices} devices" if (self.devices or 1) > 1 else ""
        return f"{self.function} on {self.platform}{several}"

    def comparison(self) -> Iterator[tuple[str, str, str, str]]:
        """Rows of a label, the figure under `jit` and under `fuse`, and their ratio."""
        count = "{:,}".format
        rows = [
            ("peak memory", lambda side: side.peak_bytes, format_bytes),
            ("temporaries", lambda side: side.temporary_bytes, format_bytes),
            ("launches", lambda side: side.launches, count),
            ("collectives", lambda side: sum(side.collectives.values()), count),
            ("collective bytes", lambda side: side.collective_bytes, format_bytes),
            ("FLOPs (jaxpr)", lambda side: side.flops, format_flops),
        ]
        for label, read, show in rows:
            before, after = read(self.jit), read(self.fuse)
            if before or after or label != "collective bytes":
                yield label, show(before), show(after), f"{after / before:.2f}x" if before else ""


def section(name: str, findings: Iterable[Finding]) -> Section:
    alike: dict[tuple[str, str, str | None], list[Finding]] = defaultdict(list)
    for finding in findings:
        alike[finding.kind, finding.message, finding.hint].append(finding)
    entries = []
    for (kind, message, hint), group in alike.items():
        lines = dict.fromkeys(finding.line for finding in group if finding.line)
        entries.append(Entry(kind, message, len(group), list(map(describe_line, lines)), hint))
    return Section(name, sorted(entries, key=lambda entry: entry.kind == "declined"))


def side(call: compat.Call, program: compat.Program) -> Side:
    figures = vars(read_figures(call.trace(program).lower().compile()))
    if out_of_reach(program.jaxpr):
        return Side(**figures, flops=0, estimated_live_bytes=[])
    jaxpr = compat.without_dead_code(inline_calls(program.jaxpr))
    live = _live_bytes(jaxpr)
    curve = [int(part.max()) for part in np.array_split(live, min(len(live), _CURVE_POINTS))]
    return Side(**figures, flops=total_flops(jaxpr), estimated_live_bytes=curve)


def _live_bytes(jaxpr: ClosedJaxpr) -> np.ndarray:
    """The temporaries at each equation, with one trip of each loop and its largest branch drawn out."""
    timeline = Timeline(Graph(jaxpr))
    pieces = list(timeline.live[:, None])
    for index, eqn in enumerate(jaxpr.eqns):
        if inner := bodies(eqn):
            curve = max(map(_live_bytes, inner), key=np.max)
            pieces[index] = pieces[index] - curve.max() + curve
    return np.concatenate(pieces)
