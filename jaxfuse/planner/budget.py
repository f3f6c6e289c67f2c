"""Every judgement of what is worth what. The passes hold none."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr

from jaxfuse.context import Context, estimate_in, target_of
from jaxfuse.cost import Estimate, estimate
from jaxfuse.transforms.offering import Option, T, Terms

# By what part the peak may exceed `jit`'s, and by what part where work is skipped.
_GROWTH, _GROWTH_IF_SKIPPING = 0.02, 0.15
# Estimates differ by this much from the alignment of a few buffers alone.
_NOISE_BYTES = 4096
# A rewrite that saves memory may be estimated to take this part more time.
_SLOWDOWN = 0.03
# It must save both this part of the temporaries and these bytes. If it is forced, any bytes do.
_SHARE_SAVED, _SHARE_SAVED_IF_FORCED, _BYTES_SAVED = 0.2, 0.1, 32 << 20
# Recomputing a whole forward pass in the backward pass makes 4/3.
_REPETITION = 1.5
# Halving a large peak is worth 7% of the time. A peak far under these bytes is worth nothing.
_WEIGHT_OF_MEMORY, _SMALL_PEAK = 0.1, 128 << 20
# Scores within this part are equal. A forced pass goes by bytes alone, which are rougher.
_TIE, _TIE_IF_FORCED = 0.005, 0.1


class Budget(Terms):
    """The default budget: no more time or memory than `jit` takes for `original`."""

    def __init__(self, original: ClosedJaxpr, context: Context) -> None:
        self.target, self._original, self._context = target_of(context), original, context
        self._estimates: dict[tuple[ClosedJaxpr, bool, bool], Estimate] = {}

    @property
    def forced(self) -> Terms:
        return _Forced(self)

    def estimate(self, jaxpr: ClosedJaxpr, outermost: bool = True) -> Estimate:
        return self._estimate(jaxpr, outermost, {})

    def price(self, jaxpr: ClosedJaxpr, compiler_options: Mapping[str, Any]) -> Estimate:
        return self._estimate(jaxpr, True, compiler_options)

    def _estimate(
        self, jaxpr: ClosedJaxpr, outermost: bool, options: Mapping[str, Any]
    ) -> Estimate:
        key = jaxpr, outermost, self.target.compiler.is_frugal(options)
        if key not in self._estimates:
            self._estimates[key] = (
                estimate_in(self._context, jaxpr, options)
                if outermost
                else estimate(jaxpr, self.target)
            )
        return self._estimates[key]

    def is_worth_saving(self, temporaries: int, saved: int) -> bool:
        return saved >= max(_SHARE_SAVED * temporaries, _BYTES_SAVED)

    def spare_bytes(self, peak: int) -> float:
        return _GROWTH / 2 * peak

    def may_repeat(self, seconds: float, before: float) -> bool:
        return seconds <= _REPETITION * before

    def score(self, seconds: float, held: int, temporaries: int) -> float:
        return seconds * (held + temporaries + _SMALL_PEAK) ** _WEIGHT_OF_MEMORY

    def pick(self, choices: Sequence[T], scores: Sequence[float]) -> T:
        return _first_within(_TIE, choices, scores)

    def objection(
        self, option: Option, before: Estimate, after: Estimate, skips: bool
    ) -> str | None:
        """Why not to take an option, as the rest of a sentence. `skips` is of the whole program."""
        growth = _GROWTH_IF_SKIPPING if skips else _GROWTH
        most = (1 + growth) * self.estimate(self._original).peak_bytes + _NOISE_BYTES
        if after.peak_bytes > max(most, before.peak_bytes):
            return f"would raise peak memory by more than {growth:.0%}"
        if _exceeds(after.open_seconds, before.open_seconds):
            return "would add work to a loop of unknown length"
        if option.aim != "memory":
            return "would save no time" if _exceeds(after.seconds, before.seconds) else None
        saved = before.temporary_bytes - after.temporary_bytes
        if not self.is_worth_saving(before.temporary_bytes, saved):
            return "would save too little memory"
        if after.seconds > (1 + _SLOWDOWN) * before.seconds:
            return f"would take {after.seconds / before.seconds:.2f}x the time"
        return None


class _Forced(Terms):
    def __init__(self, budget: Budget) -> None:
        self.budget, self.target = budget, budget.target

    @property
    def forced(self) -> Terms:
        return self

    def estimate(self, jaxpr: ClosedJaxpr, outermost: bool = True) -> Estimate:
        return self.budget.estimate(jaxpr, outermost)

    def is_worth_saving(self, temporaries: int, saved: int) -> bool:
        return saved >= max(_SHARE_SAVED_IF_FORCED * temporaries, 1)

    def spare_bytes(self, peak: int) -> float:
        return float("inf")

    def may_repeat(self, seconds: float, before: float) -> bool:
        return True

    def score(self, seconds: float, held: int, temporaries: int) -> float:
        return temporaries

    def pick(self, choices: Sequence[T], scores: Sequence[float]) -> T:
        return _first_within(_TIE_IF_FORCED, choices, scores)


def _exceeds(seconds: float, other: float) -> bool:
    return seconds > other and not math.isclose(seconds, other)


def _first_within(tie: float, choices: Sequence[T], scores: Sequence[float]) -> T:
    most = (1 + tie) * min(scores)
    return next(choice for choice, score in zip(choices, scores) if score <= most)
