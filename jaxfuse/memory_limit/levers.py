"""The ways to save memory, from the cheapest to the dearest, ranked by estimate."""

import bisect
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

from jaxfuse.context import Pass
from jaxfuse.graph import Graph, Timeline, inline_calls, walk
from jaxfuse.graph.scheduling import FRUGAL_SCHEDULER
from jaxfuse.passes import ChainUpdates, ReleaseBuffers, SelectToCond, TileRows
from jaxfuse.passes.recompute import MOST_EFFORT, Recompute
from jaxfuse.pipeline import Rewritten

_TILE_COUNTS = (2, 4, 8, 16, 32, 64)
_STEPS_PER_EFFORT = 4
# A lever is kept only if it takes the estimate down to this part.
_HELPS = 0.97


@dataclasses.dataclass(frozen=True, order=True)
class Levers:
    """What is added to the user's passes. The order is that of their cost in time."""

    effort: float = 0
    tiles: int = 0
    early_updates: bool = False
    reordered: bool = False

    def passes(self, own: Sequence[Pass]) -> list[Pass]:
        """The passes with all levers but recomputation, which follows them."""
        chosen = list(own)
        if self.tiles > max((p.tiles or 0 for p in own if isinstance(p, TileRows)), default=0):
            chosen = [each for each in chosen if not isinstance(each, TileRows)]
            chosen.insert(
                bool(chosen) and isinstance(chosen[0], SelectToCond), TileRows(self.tiles)
            )
        if self.early_updates:
            chosen = _with(chosen, ChainUpdates("early"))
        return _with(chosen, ReleaseBuffers("always")) if self.reordered else chosen


def _with(passes: list[Pass], forced: Pass) -> list[Pass]:
    replaced = [forced if type(each) is type(forced) else each for each in passes]
    return replaced if forced in replaced else [*replaced, forced]


class Ladder:
    """Rewrites one step with any levers, and estimates its temporaries without compiling."""

    def __init__(
        self,
        start: Rewritten,
        passes: Sequence[Pass],
        run: Callable[[Rewritten, Sequence[Pass]], Rewritten],
        platform: str,
    ) -> None:
        self._start, self._passes, self._run, self._platform = start, passes, run, platform
        self._failed: set[str] = set()
        self._rewrites: dict[Levers, Rewritten] = {}
        self._estimates: dict[Levers, int] = {}

    def rewrite(self, levers: Levers) -> Rewritten:
        if levers not in self._rewrites:
            self._rewrites[levers] = self._rewrite(levers)
        return self._rewrites[levers]

    def _rewrite(self, levers: Levers) -> Rewritten:
        start, passes = self._start, levers.passes(self._passes)
        if levers.effort:
            start = self.rewrite(dataclasses.replace(levers, effort=0))
            # XLA's memory-saving scheduler puts weight gradients off, which keeps every copy alive.
            options = {k: v for k, v in start.compiler_options.items() if k not in FRUGAL_SCHEDULER}
            start = dataclasses.replace(start, compiler_options=options)
            passes = [Recompute(levers.effort)]
        # A pass that failed has warned once, and is not tried again.
        result = self._run(start, [p for p in passes if type(p).__name__ not in self._failed])
        self._failed.update(result.passes_that("failed"))
        return result

    def estimate(self, levers: Levers) -> int:
        if levers not in self._estimates:
            self._estimates[levers] = Timeline(Graph(inline_calls(self.rewrite(levers).jaxpr))).peak
        return self._estimates[levers]

    @property
    def can_reschedule(self) -> bool:
        """Whether XLA has a scheduler that saves memory, and the usual passes didn't ask for it."""
        asked = self.rewrite(Levers()).compiler_options
        return self._platform == "cpu" and asked.keys().isdisjoint(FRUGAL_SCHEDULER)

    def cheapest(self, most: float, after: Levers) -> Levers | None:
        """The cheapest levers beyond `after` whose estimate is within `most`, else the strongest."""
        for step in self._without_recomputation():
            if step > after and self.estimate(step) <= most:
                return step
        if not (rungs := [each for each in self._recomputations() if each > after]):
            return self._base if self._base > after else None
        first = bisect.bisect_left(rungs, True, key=lambda each: self.estimate(each) <= most)
        return rungs[min(first, len(rungs) - 1)]

    def all(self) -> list[Levers]:
        """Everything that `cheapest` can return, in order."""
        return [*self._without_recomputation(), *self._recomputations()]

    @functools.cached_property
    def _base(self) -> Levers:
        """What recomputation is added to."""
        return [Levers(), *(s for s in self._without_recomputation() if not s.reordered)][-1]

    def _recomputations(self) -> list[Levers]:
        steps = range(1, MOST_EFFORT * _STEPS_PER_EFFORT + 1)
        rungs = [dataclasses.replace(self._base, effort=s / _STEPS_PER_EFFORT) for s in steps]
        return rungs if self.estimate(rungs[-1]) < self.estimate(self._base) else []

    def _helps(self, levers: Levers, over: Levers) -> bool:
        return self.estimate(levers) < _HELPS * self.estimate(over)

    def _without_recomputation(self) -> Iterator[Levers]:
        """Each step that lowers the estimate. No estimate sees what XLA's scheduler does."""
        best = Levers()
        # Tried only on its own: it mixes forward and backward work, which recomputation tells apart.
        if self.can_reschedule or self._helps(Levers(reordered=True), best):
            yield Levers(reordered=True)
        early = dataclasses.replace(best, early_updates=True)
        has_loops = any(eqn.primitive.name == "scan" for eqn, _ in walk(self._start.jaxpr))
        # Outside loops, XLA places updates better than barriers do.
        if has_loops and self._helps(early, best):
            yield (best := early)
        for tiles in _TILE_COUNTS:
            tiled = dataclasses.replace(best, tiles=tiles)
            if self._helps(tiled, best):
                yield (best := tiled)
            elif best.tiles:
                return
