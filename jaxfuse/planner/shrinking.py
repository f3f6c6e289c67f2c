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
            if self.seconds(settings) <= _FREE * self.seconds(self.usual):
                break
        return min(found, key=self.seconds, default=None)

    @functools.cached_property
    def smallest(self) -> list[Settings]:
        """Those of distinct programs, the least temporaries first. No limit has a say in them."""
        found = [self.usual]
        for settings in dict.fromkeys([self.usual, *self._starts(0, ())]):
            aim = math.inf
            while 0 < self.size(settings) <= aim:
                settings = self._pushed(settings, aim := _NEXT_AIM * self.size(settings), ())
            found += [settings, *(self._with(settings, at) for at in self.changed(settings)[:2])]
        found.sort(key=lambda each: (self.size(each), self.seconds(each)))
        return list({self.search.best(each).program: each for each in reversed(found)}.values())[
            ::-1
        ]

    def eased(self, settings: Settings, aim: float) -> Settings:
        """Without what the aim can spare. The settings must be within it."""
        fits = lambda each: self.size(each) <= aim

        def climb(at: int, steps: Sequence[Finder | None]) -> Settings:
            ladder = [*(self._with(settings, at, each) for each in steps), settings]
            first = ladder[bisect.bisect_left(ladder, True, hi=len(steps), key=fits)]
            return first if self.seconds(first) <= self.seconds(settings) else settings

        for at in self.changed(settings):
            settings = climb(at, [self.usual[at]])
        for at in self.changed(settings):
            # From the end, since easing one way may take it off the list.
            for way in range(-len(self._at(settings, at).milder()), 0):
                settings = climb(at, self._at(settings, at).milder()[way])
        return settings

    def _fitting(self, aim: float, barred: Collection[int]) -> Iterator[Settings]:
        if self.size(self.usual) <= aim:
            yield self.usual
        starts = []
        for start in self._starts(aim, barred):
            starts.append(start)
            if self.size(start) <= aim:
                yield start
        for start in [self.usual, *starts]:
            if best := self._shrunk(start, aim, barred):
                yield best
                yield from self._rivals(start, best, aim, {*barred})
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
        for finder in self._at(settings, at).stronger(version.jaxpr, self.estimate(settings), aim):
            new = self._with(settings, at, finder)
            if self.size(new) < _HELPS * size:
                return self._pushed_at(new, at, aim)
            acts = self.search.best(new).program != version.program
            if acts and at in self._together and self.size(new) <= _HARMLESS * size:
                harmless = harmless or new
        return self._pushed_at(harmless, at, aim) if harmless else settings

    def _at(self, settings: Settings, at: int) -> Finder:
        return settings[at] or self._finders[at]

    def _with(self, settings: Settings, at: int, finder: Finder | None = None) -> Settings:
        """With `None`, the usual one."""
        return *settings[:at], finder or self.usual[at], *settings[at + 1 :]
