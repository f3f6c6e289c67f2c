"""Every judgement of what is worth what. The rewrites hold none."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from jax.extend.core import ClosedJaxpr

from jaxfuse.context import Context, estimate_in, target_of
from jaxfuse.cost import Estimate, estimate
from jaxfuse.cost.skipping import SkipCost

T = TypeVar("T")
# What an action must gain. Skipping work gains time, and is allowed more memory.
Aim = Literal["time", "skipping", "memory"]

# By what part the peak may exceed `jit`'s, and by what part where work is skipped.
GROWTH, _GROWTH_IF_SKIPPING = 0.02, 0.15
# This part of a card's memory may go on top, to save that part of the time.
_SHARE_OF_A_CARD, _TIME_FOR_IT = 0.001, 0.1
# Estimates differ by this much from the alignment of a few buffers alone.
_NOISE_BYTES = 4096
# An action that saves memory may be estimated to take this part more time.
_SLOWDOWN = 0.03
# It must save both this part of the temporaries and these bytes.
_SHARE_SAVED, BYTES_SAVED = 0.2, 32 << 20
# Halving a large peak is worth 7% of the time. A peak far under these bytes is worth nothing.
_WEIGHT_OF_MEMORY, _SMALL_PEAK = 0.1, 128 << 20
# A mask is taken to keep this share of the rows. If it keeps all, the step may take that part more time.
_USUALLY_KEPT, _IF_ALL_KEPT = 1 / 3, 0.05
# Skipping must save this part of its work's time and of the step's, and that of so many branches.
_OF_THE_WORK, _OF_THE_STEP, _BRANCHES = 0.2, 0.001, 10
# Scores within this part are equal.
_TIE = 0.005


class Verdict(NamedTuple):
    tiles: int
    objection: str | None
    score: float

    @property
    def rank(self) -> tuple[bool, float]:
        return bool(self.objection), self.score


class Objective:
    """The fastest program within `jit`'s peak for `original`, judged by the estimate.

    Under a limit, that is where the search starts from: see `planner/shrinking.py`.
    """

    def __init__(self, original: ClosedJaxpr, context: Context) -> None:
        self.original, self.context, self.target = original, context, target_of(context)
        self._estimates: dict[tuple[ClosedJaxpr, bool, bool], Estimate] = {}

    def estimate(
        self, jaxpr: ClosedJaxpr, options: Mapping[str, Any] = {}, is_body: bool = False
    ) -> Estimate:
        """The cost of the whole step with these compiler options, or of a body on its own."""
        key = jaxpr, is_body, self.target.compiler.is_frugal(options)
        if key not in self._estimates:
            self._estimates[key] = (
                estimate(jaxpr, self.target)
                if is_body
                else estimate_in(self.context, jaxpr, options)
            )
        return self._estimates[key]

    def is_worth_saving(self, temporaries: int, saved: int) -> bool:
        return saved >= max(_SHARE_SAVED * temporaries, BYTES_SAVED)

    def score(self, seconds: float, peak: int) -> float:
        """Of two programs that are allowed, the one with the lower score is the better."""
        return seconds * (peak + _SMALL_PEAK) ** _WEIGHT_OF_MEMORY

    def on_skipping(
        self, cost: SkipCost, counts: Sequence[int], kept: float | None, share: float, step: float
    ) -> "Verdict":
        """The best count, and why not to skip even so.

        Args:
            kept: The share of the rows that the mask keeps at most, if that is known.
            share: The share of the step's time that masks with no such bound have a say in.
            step: The step's seconds for each time that this work runs.
        """
        plain, usual = cost.plain_seconds, _USUALLY_KEPT if kept is None else kept
        most = plain * (1 + _IF_ALL_KEPT / min(share, 1)) if share and kept is None else math.inf
        safe = [n for n in counts if cost.seconds(n, 1) <= most]
        holding = lambda n: self.target.seconds_to_hold(cost.tile_bytes(n) + cost.stored_bytes)
        tiles = min(safe or counts, key=lambda n: cost.seconds(n, usual) + holding(n))
        seconds, objection = cost.seconds(tiles, usual), None
        least = max(
            _OF_THE_WORK * plain, _OF_THE_STEP * step, _BRANCHES * self.target.branch_seconds
        )
        if plain - seconds < least:
            objection = "would save too little time"
        elif not safe:
            objection = "would cost too much time if every row is kept"
        return Verdict(
            tiles, objection, self.score(seconds + holding(tiles), int(cost.stored_bytes))
        )

    def objection(self, aim: Aim, before: Estimate, after: Estimate, skips: bool) -> str | None:
        """Why not to take an action, as the rest of a sentence. `skips` is of the whole program."""
        growth = _GROWTH_IF_SKIPPING if skips else GROWTH
        most = (1 + growth) * self.estimate(self.original).peak_bytes + _NOISE_BYTES
        if after.seconds <= (1 - _TIME_FOR_IT) * before.seconds:
            most += _SHARE_OF_A_CARD * (self.target.memory_bytes or 0)
        if after.peak_bytes > max(most, before.peak_bytes):
            return f"would raise peak memory by more than {growth:.0%}"
        if _exceeds(after.open_seconds, before.open_seconds):
            return "would add work to a loop of unknown length"
        if aim == "skipping" and after.bytes_sent > (1 + GROWTH) * before.bytes_sent:
            return "would send more bytes between the devices"
        if aim != "memory":
            return "would save no time" if _exceeds(after.seconds, before.seconds) else None
        saved = before.temporary_bytes - after.temporary_bytes
        if not self.is_worth_saving(before.temporary_bytes, saved):
            return "would save too little memory"
        if after.seconds > (1 + _SLOWDOWN) * before.seconds:
            return f"would take {after.seconds / before.seconds:.2f}x the time"
        return None


def first_of_the_best(choices: Iterable[T], score: Callable[[T], float], tie: float = _TIE) -> T:
    """The first of those whose scores estimates can't tell from the lowest."""
    scored = [(score(each), each) for each in choices]
    most = (1 + tie) * min(own for own, _ in scored)
    return next(each for own, each in scored if own <= most)


def _exceeds(seconds: float, other: float) -> bool:
    return seconds > other and not math.isclose(seconds, other)
