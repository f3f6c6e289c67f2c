"""The buffers alive at a program's estimated peak."""

import bisect
import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence

from jaxfuse.arguments import format_bytes
from jaxfuse.cost import Estimate
from jaxfuse.cost.operations import Value
from jaxfuse.ir import user_line
from jaxfuse.report.locations import describe_line

# At least and at most so many are listed, until they make up this part of all.
_FEWEST, _MOST, _ENOUGH = 5, 10, 0.8


@dataclasses.dataclass(frozen=True)
class Buffer:
    """`count` arrays of one type and origin: a pytree path or a source line. `bytes` are for one device."""

    origin: str
    type: str
    count: int
    bytes: int

    def __str__(self) -> str:
        times = f"{self.count} x " if self.count > 1 else ""
        return f"{format_bytes(self.bytes):>10}  {times}{self.type}  {self.origin}"


def largest_buffers(estimate: Estimate, input_names: Sequence[str]) -> list[Buffer]:
    alive: list[tuple[str, Value]] = list(zip(input_names, estimate.inputs))
    alive += [(_origin(each.value), each.value) for each in estimate.timeline.at_peak_in_full()]
    counts = Counter(
        (origin, value.atom.aval.str_short(short_dtypes=True), value.nbytes)
        for origin, value in alive
    )
    found = [
        Buffer(origin, kind, n, n * size) for (origin, kind, size), n in counts.items() if size
    ]
    found.sort(key=lambda buffer: -buffer.bytes)
    totals = [*itertools.accumulate(each.bytes for each in found)] or [0]
    needed = bisect.bisect_left(totals, _ENOUGH * totals[-1]) + 1
    listed = found[: min(max(needed, _FEWEST), _MOST)]
    if needed > _MOST:  # A model has many leaves, and none is large.
        names = set(input_names)
        for origin, is_given in ("other arguments", True), ("other temporaries", False):
            if rest := [each for each in found[_MOST:] if (each.origin in names) == is_given]:
                count, total = (sum(own) for own in zip(*((x.count, x.bytes) for x in rest)))
                listed.append(Buffer(origin, "array", count, total))
    return listed


def _origin(value: Value) -> str:
    if not value.producer or not (eqn := value.producer.eqn):
        return "a slice of a loop's operand"
    line = user_line(eqn)
    return f"{eqn.primitive.name} at {describe_line(line)}" if line else eqn.primitive.name
