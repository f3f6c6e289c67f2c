"""The buffers alive at a program's estimated peak."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from jax.extend.core import ClosedJaxpr, Var

from jaxfuse.arguments import format_bytes
from jaxfuse.graph import Graph, Timeline, bodies, inline_calls, nbytes, user_line
from jaxfuse.report.locations import describe_line

_LISTED = 5


@dataclasses.dataclass(frozen=True)
class Buffer:
    """`count` arrays of one type and origin: a pytree path or a source line. Sizes are unsharded."""

    origin: str
    type: str
    count: int
    bytes: int

    def __str__(self) -> str:
        times = f"{self.count} x " if self.count > 1 else ""
        return f"{format_bytes(self.bytes):>10}  {times}{self.type}  {self.origin}"


def largest_buffers(jaxpr: ClosedJaxpr, input_names: Sequence[str]) -> list[Buffer]:
    timeline = Timeline(Graph(inline_calls(jaxpr)))
    alive: list[tuple[str, Var]] = list(zip(input_names, timeline.graph.invars))
    while timeline.peak:
        graph = timeline.graph
        for var in timeline.live_at(timeline.peak_index):
            eqn = graph.eqns[graph.producer[var]]
            line = user_line(eqn)
            alive.append((describe_line(line) if line else eqn.primitive.name, var))
        if not (inner := bodies(graph.eqns[timeline.peak_index])):
            break
        timeline = max((Timeline(Graph(body)) for body in inner), key=lambda each: each.peak)
    counts = Counter(
        (origin, v.aval.str_short(short_dtypes=True), nbytes(v)) for origin, v in alive
    )
    found = [
        Buffer(origin, kind, n, n * size) for (origin, kind, size), n in counts.items() if size
    ]
    return sorted(found, key=lambda buffer: -buffer.bytes)[:_LISTED]
