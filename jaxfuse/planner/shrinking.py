"""The settings with which the search gives the fastest plan within an aim, by the estimate.

Finders are made stronger, one after another, until the temporaries fit. Then all that the aim can
spare is eased again. A finder that costs time is then left out, to see if the others do better.
"""

import bisect
import functools
import math
from collections.abc import Collection, Iterator, Sequence

from jaxfuse.context import live_flops
from jaxfuse.cost import Estimate
from jaxfuse.planner.search import Search, Settings
from jaxfuse.transforms.actions import Finder

# A setting helps if it takes the estimate down to this part.
_HELPS = 0.97
# One that gains nothing at first, as at one of two equal peaks, may add this part.
_HARMLESS = 1.05
# Settings that take no more than this part of the time are as good as free.
_FREE = 1.02
# The search ends at a plan within this part of the usual time. The estimate couldn't tell a better one.
_GOOD_ENOUGH = 1.05
# Settings that take more than this part are a last resort.
_COSTLY = 1.5
# A tenth of the memory is worth twice the time.
_WEIGHT_OF_SIZE = 6.6
# Between a plan and the usual one, so many aims are tried.
_RUNGS = 8
# On the way to the least peak, each aim is this part of what has been reached.
_NEXT_AIM = 1 / 8


class Shrinker:
    """`finders` has one for each place of the `usual` settings, also where those leave it out."""

    def __init__(self, search: Search, usual: Settings, finders: Sequence[Finder]) -> None:
        self.search, self.usual, self._finders = search, usual, finders
        ranked = [(each.resort, at) for at, each in enumerate(finders) if each.resort is not None]
        self._together = [at for _, at in sorted(ranked)]
        self._alone = [at for at, each in enumerate(finders) if each.resort is None]

    def estimate(self, settings: Settings) -> Estimate:
        return self.search.estimate(self.search.best(settings))

    def size(self, settings: Settings) -> int:
        return self.estimate(settings).temporary_bytes

    def seconds(self, settings: Settings) -> float:
        return self.estimate(settings).seconds

    def flops(self, settings: Settings) -> int:
        """For each device."""
        return live_flops(self.search.context, self.search.best(settings).jaxpr)

    def changed(self, settings: Settings) -> list[int]:
        """The places that differ from the usual, the last resort first."""
        places = (*reversed(self._together), *self._alone)
        return [at for at in places if settings[at] != self.usual[at]]

    def fastest(self, aim: float, barred: Collection[int] = ()) -> Settings | None:
        """`None` if nothing is estimated to be that small. The `barred` places stay as usual."""
        found = []
        for settings in self._fitting(aim, barred):
            found.append(settings)
            if self.seconds(settings) <= _GOOD_ENOUGH * self.seconds(self.usual):
                break
        return min(found, key=self.seconds, default=None)

    @functools.cached_property
    def smallest(self) -> list[Settings]:
        """The least temporaries, and a runner-up in case the estimate errs. No limit has a say."""
        reached = {each: self._deepest(each, ()) for each in [self.usual, *self._starts(0, ())]}
        found = [*reached, *reached.values()]
        for start in dict.fromkeys([self.usual, min(reached, key=lambda s: self.size(reached[s]))]):
            if costly := self._costly(reached[start]):
                found.append(self._deepest(start, costly))
        first = min(found, key=self.size)
        first = self._without_spare(first, self.size(first))
        program = self.search.best(first).program
        others = [each for each in found if self.search.best(each).program != program]
        # The faster is the simpler, and so the likelier to be estimated well.
        rank = lambda each: self.seconds(each) * self.size(each) ** _WEIGHT_OF_SIZE
        return [first, *sorted(others, key=rank)[:1]]

    def cost(self, settings: Settings, peak: float | None = None) -> float:
        """Time and peak as one figure, in which a tenth of the peak is worth twice the time."""
        peak = self.estimate(settings).peak_bytes if peak is None else peak
        return self.seconds(settings) * peak**_WEIGHT_OF_SIZE

    def worthwhile(self, smallest: Settings) -> list[Settings]:
        """Plans from the smallest on, the least costly first."""
        if self.seconds(smallest) <= 2 * self.seconds(self.usual):
            return [smallest]
        found = [smallest, self.usual]
        for aim in self._ladder(smallest):
            # Even at the usual speed, no larger plan would be better.
            peak = self.estimate(smallest).held_bytes + (self.size(smallest) + aim) / 2
            if self.cost(self.usual, peak) >= min(map(self.cost, found)):
                break
            found += filter(None, [self.eased(smallest, aim), self.fastest(aim)])
        return sorted(dict.fromkeys(found), key=self.cost)

    def smallest_in(self, seconds: float, slower: Settings) -> Settings:
        """A plan that takes no longer than this, and not much more memory than it must."""
        ladder = [*self._ladder(slower), self.size(self.usual)]
        plan = lambda aim: self.fastest(aim) or slower
        is_fast = lambda aim: self.seconds(plan(aim)) <= seconds
        return plan(ladder[bisect.bisect_left(ladder, True, hi=len(ladder) - 1, key=is_fast)])

    def _ladder(self, settings: Settings) -> list[float]:
        """Aims up to the usual size. The first adds a tenth to the peak, and each other twice as much."""
        own = self.estimate(settings)
        aims = (own.temporary_bytes + own.peak_bytes / 10 * 2**n for n in range(_RUNGS))
        return [aim for aim in aims if aim < self.size(self.usual)]

    def eased(self, settings: Settings, aim: float) -> Settings:
        """As mild as the aim allows. The settings must be within it."""
        settings = self._without_spare(settings, aim)
        for at in self.changed(settings):
            # From the end, since easing one way may take it off the list.
            for way in range(-len(self._at(settings, at).milder()), 0):
                settings = self._mildest(settings, at, self._at(settings, at).milder()[way], aim)
        return settings

    def _without_spare(self, settings: Settings, aim: float) -> Settings:
        for at in self.changed(settings):
            settings = self._mildest(settings, at, [None], aim)
        return settings

    def _mildest(
        self, settings: Settings, at: int, steps: Sequence[Finder | None], aim: float
    ) -> Settings:
        ladder = [*(self._with(settings, at, each) for each in steps), settings]
        fits = lambda each: self.size(each) <= aim
        first = ladder[bisect.bisect_left(ladder, True, hi=len(steps), key=fits)]
        return first if self.seconds(first) <= self.seconds(settings) else settings

    def _deepest(self, settings: Settings, barred: Collection[int]) -> Settings:
        aim = math.inf
        while 0 < self.size(settings) <= aim:
            settings = self._pushed(settings, aim := _NEXT_AIM * self.size(settings), barred)
        return settings

    def _costly(self, settings: Settings) -> list[int]:
        """The place that takes the most time, if that is much. It may have stood in a better one's way."""
        if self.seconds(settings) <= _COSTLY * self.seconds(self.usual):
            return []
        places = (at for at in self.changed(settings) if at in self._together)
        return sorted(places, key=lambda at: self.seconds(self._with(settings, at)))[:1]

    def _fitting(self, aim: float, barred: Collection[int]) -> Iterator[Settings]:
        if self.size(self.usual) <= aim:
            yield self.usual
        starts = []
        for start in self._starts(aim, barred):
            starts.append(start)
            if self.size(start) <= aim:
                yield start
        for start in [self.usual, *starts]:
            own, best = {*barred}, self._shrunk(start, aim, barred)
            if not best and (costly := self._costly(self._pushed(start, aim, barred))):
                best = self._shrunk(start, aim, own := {*barred, *costly})
            if best:
                yield best
                yield from self._rivals(start, best, aim, own)
            if best or any(self.size(each) <= aim for each in starts):
                return

    def _rivals(
        self, start: Settings, best: Settings, aim: float, barred: set[int]
    ) -> Iterator[Settings]:
        """What the others reach without a finder that costs time. If that is faster, it stays out."""
        tried = set(self._alone)
        while (at := next((at for at in self.changed(best) if at not in tried), None)) is not None:
            tried.add(at)
            if self.seconds(best) <= _FREE * self.seconds(self._with(best, at)):
                continue
            rival = self._shrunk(start, aim, {*barred, at})
            if rival and self.seconds(rival) < self.seconds(best):
                barred.add(at)
                yield (best := rival)

    def _starts(self, aim: float, barred: Collection[int]) -> Iterator[Settings]:
        """Each finder that is tried alone, as far as it helps."""
        pushed = (self._pushed_at(self.usual, at, aim) for at in self._alone if at not in barred)
        return (each for each in pushed if each != self.usual)

    def _shrunk(self, start: Settings, aim: float, barred: Collection[int]) -> Settings | None:
        pushed = self._pushed(start, aim, barred)
        return self.eased(pushed, aim) if self.size(pushed) <= aim else None

    def _pushed(self, settings: Settings, aim: float, barred: Collection[int]) -> Settings:
        """Goes round as long as that helps, since each finder may bare a peak for another."""
        best, before = settings, math.inf
        while aim < self.size(best) < _HELPS * before:
            before = self.size(best)
            for at in (each for each in self._together if each not in barred):
                settings = self._pushed_at(settings, at, aim)
                best = min(best, settings, key=self.size)
        return best

    def _pushed_at(self, settings: Settings, at: int, aim: float) -> Settings:
        """Takes the first stronger setting that helps, or else one that does no harm, and goes on."""
        if (size := self.size(settings)) <= aim:
            return settings
        version, harmless = self.search.best(settings), None
        for finder in self._at(settings, at).stronger(
            self.search.jaxpr, self.estimate(settings), aim
        ):
            new = self._with(settings, at, finder)
            if self.size(new) < _HELPS * size:
                return self._pushed_at(new, at, aim)
            acts = self.search.best(new).program != version.program
            if acts and finder.resort and self.size(new) <= _HARMLESS * size:
                harmless = harmless or new
        return self._pushed_at(harmless, at, aim) if harmless else settings

    def _at(self, settings: Settings, at: int) -> Finder:
        return settings[at] or self._finders[at]

    def _with(self, settings: Settings, at: int, finder: Finder | None = None) -> Settings:
        """With `None`, the usual one."""
        return *settings[:at], finder or self.usual[at], *settings[at + 1 :]
