"""What a report holds, as plain data."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from jaxfuse import _jax
from jaxfuse._jax.dispatch import Call, Program
from jaxfuse.arguments import format_bytes, format_flops
from jaxfuse.context import Finding
from jaxfuse.cost import Estimate
from jaxfuse.cost.compiled import Figures, read_figures
from jaxfuse.cost.compiling import Refusal, compile_or_refusal
from jaxfuse.cost.timeline import Timeline
from jaxfuse.cost.work import total_flops
from jaxfuse.report.buffers import Buffer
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
class Side:
    """The program under `jit`, or under `fuse`. If the compiler refused it, there are no figures."""

    figures: Figures | None
    refused: str | None
    flops: int
    estimated_live_bytes: list[int]

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "figures" not in state:  # The first release pickled them among the other fields.
            own = {field.name: state.pop(field.name) for field in dataclasses.fields(Figures)}
            state |= {"figures": Figures(**own), "refused": None}
        vars(self).update(state)

    def to_dict(self) -> dict[str, Any]:
        data = dataclasses.asdict(self)
        absent = dict.fromkeys(field.name for field in dataclasses.fields(Figures))
        return (data.pop("figures") or absent) | data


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
            ("peak memory", lambda figures: figures.peak_bytes, format_bytes),
            ("temporaries", lambda figures: figures.temporary_bytes, format_bytes),
            ("launches", lambda figures: figures.launches, count),
            ("collectives", lambda figures: sum(figures.collectives.values()), count),
            ("collective bytes", lambda figures: figures.collective_bytes, format_bytes),
        ]
        for label, read, show in rows:
            values = [read(side.figures) if side.figures else None for side in self.sides.values()]
            if any(values) or label != "collective bytes":
                yield _row(label, show, *values)
        yield _row("FLOPs (jaxpr)", format_flops, self.jit.flops, self.fuse.flops)

    @property
    def sides(self) -> dict[str, Side]:
        return {"jit": self.jit, "fuse": self.fuse}

    def refusals(self) -> Iterator[str]:
        for name, side in self.sides.items():
            if side.refused:
                yield f"The compiler refused the step under {name} as too large: {side.refused}"


def _row(
    label: str, show: Callable[[int], str], before: int | None, after: int | None
) -> tuple[str, str, str, str]:
    first, second = ("refused" if value is None else show(value) for value in (before, after))
    return label, first, second, f"{after / before:.2f}x" if before and after is not None else ""


def section(name: str, findings: Iterable[Finding]) -> Section:
    alike: dict[tuple[str, str, str | None], list[Finding]] = defaultdict(list)
    for finding in findings:
        alike[finding.kind, finding.message, finding.hint].append(finding)
    entries = []
    for (kind, message, hint), group in alike.items():
        lines = dict.fromkeys(finding.line for finding in group if finding.line)
        entries.append(Entry(kind, message, len(group), list(map(describe_line, lines)), hint))
    return Section(name, sorted(entries, key=lambda entry: entry.kind == "declined"))


def side(call: Call, program: Program, estimate: Estimate | None) -> Side:
    compiled = compile_or_refusal(call, program)
    figures = None if isinstance(compiled, Refusal) else read_figures(compiled)
    refused = compiled.message if isinstance(compiled, Refusal) else None
    if estimate is None:
        return Side(figures, refused, flops=0, estimated_live_bytes=[])
    live = _live_bytes(estimate.timeline)
    curve = [int(part.max()) for part in np.array_split(live, min(len(live), _CURVE_POINTS))]
    return Side(figures, refused, total_flops(_jax.without_dead_code(program.jaxpr)), curve)


def _live_bytes(timeline: Timeline) -> np.ndarray:
    """The temporaries at each kernel, with one trip of each loop and its largest branch drawn out."""
    pieces = list(timeline.live[:, None])
    for position, kernel in enumerate(timeline.kernels):
        if inner := timeline.inner.get(kernel):
            pieces[position] = np.maximum(pieces[position] - inner.peak + _live_bytes(inner), 0)
    return np.concatenate(pieces)
