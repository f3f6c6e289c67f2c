"""Checking plans by compiling them, four at most. Each corrects the estimate for the next."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping

import jax
from tqdm import tqdm

from jaxfuse.arguments import format_bytes, format_flops
from jaxfuse.context import Finding
from jaxfuse.cost.compiled import peak_bytes, temporary_bytes
from jaxfuse.cost.compiling import Refusal
from jaxfuse.cost.traffic import bytes_sent
from jaxfuse.planner.plan import Rewritten
from jaxfuse.planner.search import Settings
from jaxfuse.planner.shrinking import Shrinker
from jaxfuse.transforms.actions import ASK_FOR_A_LIMIT

MOST_COMPILATIONS = 4
# The smallest plans are always compiled before a limit fails, so the peak that it names can be had.
_FINALISTS = 2
# An aim stays this part below what would just fit.
_MARGIN = 0.03
# The usual program is compiled only if its temporaries are estimated within so many times the aim.
# Where nobody asked for a limit, it gets the benefit of more doubt.
_NEAR, _NEAR_UNASKED = 1.25, 2
# A plan that sends more than this part of the usual bytes is a last resort.
_TRAFFIC = 1.1
# Peaks within this part of the least are equal, and the fastest wins.
_NEAR_EQUAL = 1.02
# A plan that may fit too is worth a compilation if it takes this part of the time or the FLOPs.
_FASTER = 0.96
# Under "least", a plan that costs so many times what another is estimated to is compared with it.
_WORSE = 2
_PROGRESS_AFTER_SECONDS = 5

Compile = Callable[[Rewritten], jax.stages.Compiled | Refusal]


@dataclasses.dataclass(frozen=True)
class Measured:
    """What a compiled program takes and sends on each device."""

    peak: int
    temporaries: int
    sent: float

    @property
    def held(self) -> int:
        return self.peak - self.temporaries


@dataclasses.dataclass(frozen=True)
class Fit:
    """The plan that a limit led to, or if it `is_missed` the smallest. It holds no array of the call.

    Attributes:
        tries: What came of each program that was compiled.
        cost: What to tell the user, if the limit makes the step slow.
    """

    settings: Settings
    rewritten: Rewritten
    shrinker: Shrinker
    tries: Mapping[object, Measured | Refusal]
    is_missed: bool = False
    cost: str | None = None

    def peak_of(self, other: Settings) -> int:
        """As compiled. Or else the estimate is taken to err as it did for this plan."""
        size, own = self.shrinker.size, self.compiled
        if isinstance(found := self.tries.get(self.shrinker.search.best(other).program), Measured):
            return found.peak
        if isinstance(own, Refusal):
            return 0
        return own.held + own.temporaries * size(other) // max(size(self.settings), 1)

    @property
    def compiled(self) -> Measured | Refusal:
        return self.tries[self.rewritten.program]


class Fitter:
    """Depends on no timing, so every process comes to the same program."""

    def __init__(self, shrinker: Shrinker, compile_: Compile) -> None:
        self._shrinker, self._usual, self._compile = shrinker, shrinker.usual, compile_
        self._tries: dict[object, Measured | Refusal] = {}
        self._tried: list[Settings] = []
        self._progress: tqdm | None = None

    def fits_as_it_is(self, limit: int, near: float = _NEAR_UNASKED) -> bool:
        return self._usual_at_best(near) <= limit and self._peak(self._usual) <= limit

    def _usual_at_best(self, near: float) -> float:
        """The usual plan's peak, if its temporaries are estimated so many times too large."""
        usual = self._shrinker.estimate(self._usual)
        return usual.held_bytes + usual.temporary_bytes / near

    def within(self, limit: int, last_resort: int = 0) -> Fit:
        """The fastest plan found within `limit`, or else within `last_resort`."""
        with self._showing(f"in {format_bytes(limit)}"):
            if self.fits_as_it_is(limit, _NEAR):
                return self._chosen(self._usual, f"fits in {format_bytes(limit)}")
            self._guided(limit, MOST_COMPILATIONS - _FINALISTS)
            if not self._best_within(limit):
                any(self._peak(each) <= limit for each in self._finalists())
            self._guided(limit, MOST_COMPILATIONS)
            if not self._best_within(limit) and len(self._tries) < MOST_COMPILATIONS:
                self._try(self._usual)  # XLA may fuse what the estimate takes to be stored.
            for bound in limit, last_resort:
                if best := self._best_within(bound):
                    return self._chosen(best, f"fits in {format_bytes(bound)}")
            return self._missed()

    def least(self) -> Fit:
        """The lowest peak that is worth its time, and among near equals the fastest."""
        with self._showing("in as little as it can"):
            if enough := self._short_of(self._shrinker.smallest[0]):
                return self._chosen(enough, "is the least that is worth its time")
            if isinstance(least := (missed := self._missed()).compiled, Refusal):
                return missed
            limit = int(_NEAR_EQUAL * least.peak)
            eased = self._shrinker.eased(missed.settings, self._aim(missed.settings, limit))
            if self._is_faster(eased, missed.settings):
                self._try(eased)
            self._guided(limit, MOST_COMPILATIONS)
            return self._chosen(self._best_within(limit) or eased, "is the least in reach")

    def _short_of(self, smallest: Settings) -> Settings | None:
        """A plan beyond which less memory isn't worth its time, unless that is the smallest."""
        shrinker, best = self._shrinker, None
        measured = lambda each: shrinker.cost(each, self._peak(each))
        for each in shrinker.worthwhile(smallest)[: MOST_COMPILATIONS - _FINALISTS]:
            # The runner-up is compiled only if the first turns out larger than it was estimated.
            if each == smallest or (best and measured(best) <= _WORSE * shrinker.cost(each)):
                break
            best = min(best or each, each, key=measured)
        return best if best and isinstance(self._result(best), Measured) else None

    def _showing(self, goal: str) -> tqdm:
        title = f"jaxfuse: fitting the step {goal}"
        self._progress = tqdm(desc=title, unit="try", delay=_PROGRESS_AFTER_SECONDS, leave=False)
        return self._progress

    def _guided(self, limit: int, most: int) -> None:
        """Compiles the likeliest plan, until one fits that no other is expected to beat."""
        while len(self._tries) < most:
            best = self._best_within(limit)
            if best and self._surprises(best) and not self._result(self._usual):
                self._try(self._usual)  # It may send as much, unknown to the estimate.
                continue
            is_loud = best is not None and self._sends_more(best)
            barred = self._shrinker.changed(best)[-1:] if best and self._surprises(best) else ()
            if (aim := self._next_aim(limit)) <= 0:
                return
            if best and not is_loud and aim * _FASTER <= self._shrinker.size(best):
                return
            new = self._shrinker.fastest(aim, barred)
            if not new or self._result(new):
                return
            if best and not is_loud and not self._is_faster(new, best):
                return
            self._try(new)

    def _next_aim(self, limit: int) -> float:
        """It goes by the smallest plan that was too large, and by the largest that fitted."""
        size, peak = self._shrinker.size, self._peak
        missed = [each for each in self._tried if peak(each) > limit]
        fitted = max((each for each in self._tried if peak(each) <= limit), key=size, default=None)
        if missed:
            nearest = min(missed, key=lambda each: self._aim(each, limit))
            aim = self._aim(nearest, limit)
            if fitted and size(fitted) < size(nearest):  # The error shrinks from one to the other.
                share = (limit - peak(fitted)) / (peak(nearest) - peak(fitted))
                aim = max(aim, size(fitted) + share * (size(nearest) - size(fitted)))
        elif fitted:
            aim = self._aim(fitted, limit)
        else:
            aim = limit - self._shrinker.estimate(self._usual).held_bytes
        return aim * (1 - _MARGIN)

    def _aim(self, tried: Settings, limit: int) -> float:
        """The estimated temporaries that would just fit, if the estimate errs as it did here."""
        last, estimate = self._try(tried), self._shrinker.estimate(tried)
        if isinstance(last, Refusal):  # There is no figure to correct the estimate with.
            return min(estimate.temporary_bytes / 2, limit - estimate.held_bytes)
        return estimate.temporary_bytes * (limit - last.held) / max(last.temporaries, 1)

    def _is_faster(self, new: Settings, old: Settings) -> bool:
        time, work = (
            of(new) / (of(old) or 1) for of in (self._shrinker.seconds, self._shrinker.flops)
        )
        return time <= 1 and min(time, work or 1) <= _FASTER

    def _best_within(self, limit: int) -> Settings | None:
        fitting = (each for each in self._tried if self._peak(each) <= limit)
        rank = lambda each: (self._sends_more(each), self._shrinker.seconds(each))
        return min(fitting, key=rank, default=None)

    def _missed(self) -> Fit:
        """It doesn't depend on the limit that failed, so the least peak can be had again."""
        return self._fit(min(self._finalists(), key=self._peak), [], is_missed=True)

    def _finalists(self) -> Iterator[Settings]:
        """If the usual plan may take less than the first, for all the estimate knows, it is the runner-up."""
        first, *others = self._shrinker.smallest
        yield first
        is_no_gain = self._usual_at_best(_NEAR_UNASKED) < self._peak(first) < math.inf
        yield from [self._usual] if is_no_gain else others

    def _result(self, settings: Settings) -> Measured | Refusal | None:
        return self._tries.get(self._shrinker.search.best(settings).program)

    def _try(self, settings: Settings) -> Measured | Refusal:
        rewritten = self._shrinker.search.best(settings)
        if (key := rewritten.program) not in self._tries:
            self._tries[key] = _measured(self._compile(rewritten))
            self._tried.append(settings)
            if self._progress is not None:
                self._progress.update()
        return self._tries[key]

    def _peak(self, settings: Settings) -> float:
        return found.peak if isinstance(found := self._try(settings), Measured) else math.inf

    def _sends_more(self, settings: Settings) -> bool:
        own = self._result(settings)
        return isinstance(own, Measured) and own.sent > _TRAFFIC * self._usually_sent()

    def _usually_sent(self) -> float:
        if isinstance(usual := self._result(self._usual), Measured):
            return usual.sent
        return self._shrinker.estimate(self._usual).bytes_sent

    def _surprises(self, settings: Settings) -> bool:
        """Whether it sends more than the usual program, and the estimate doesn't know."""
        own, usual = (self._shrinker.estimate(each).bytes_sent for each in (settings, self._usual))
        return self._sends_more(settings) and own <= _TRAFFIC * usual

    def _chosen(self, settings: Settings, outcome: str) -> Fit:
        found, usual = self._result(settings), self._result(self._usual)
        assert isinstance(found, Measured)
        fits = f"the compiled peak of {format_bytes(found.peak)} {outcome}"
        if found is usual:
            return self._fit(self._usual, [Finding("declined", f"{fits} already")])
        before, after = map(self._shrinker.flops, (self._usual, settings))
        start = f"an estimated {format_bytes(self._shrinker.estimate(self._usual).peak_bytes)}"
        if usual:
            refused = isinstance(usual, Refusal)
            start = (
                "a step that didn't compile" if refused else format_bytes(self._peak(self._usual))
            )
        count = "1 compilation" if len(self._tries) == 1 else f"{len(self._tries)} compilations"
        message = (
            f"{fits}, from {start}, after {count}, for {format_flops(max(after - before, 0))} "
            f"more ({after / max(before, 1):.2f}x)"
        )
        refusals = (each.message for each in self._tries.values() if isinstance(each, Refusal))
        notes = [f"the compiler refused a candidate as too large: {each}" for each in refusals]
        if self._sends_more(settings):
            sent = f"{format_bytes(found.sent)} in place of {format_bytes(self._usually_sent())}"
            notes.append(f"nothing that sends less fits: each device sends {sent}")
        findings = [Finding("applied", message), *(Finding("declined", each) for each in notes)]
        return self._fit(settings, findings)

    def _fit(self, settings: Settings, findings: list[Finding], is_missed: bool = False) -> Fit:
        rewritten = self._shrinker.search.best(settings)
        # What a pass would do for a limit, this one has done.
        turns = tuple(
            dataclasses.replace(
                turn, findings=tuple(f for f in turn.findings if f.hint != ASK_FOR_A_LIMIT)
            )
            for turn in rewritten.turns
        )
        rewritten = dataclasses.replace(rewritten, turns=turns).opening("memory_limit", findings)
        return Fit(settings, rewritten, self._shrinker, self._tries, is_missed)


def _measured(compiled: jax.stages.Compiled | Refusal) -> Measured | Refusal:
    if isinstance(compiled, Refusal):
        return compiled
    sent = bytes_sent(compiled.as_text() or "")
    return Measured(peak_bytes(compiled), temporary_bytes(compiled), sent)
