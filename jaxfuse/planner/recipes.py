"""The programs that a limit chooses among: the user's passes, with variants that save memory."""

import bisect
import dataclasses
import functools
from collections.abc import Iterator, Sequence

from jaxfuse.context import Context, Pass, estimate_in, target_of
from jaxfuse.cost import Estimate
from jaxfuse.ir import Form, form_of, inline_calls, walk
from jaxfuse.passes import ChainUpdates, ReleaseBuffers, SelectToCond, TileRows
from jaxfuse.passes.offering import SCHEDULES
from jaxfuse.passes.recompute import MOST_EFFORT, Recompute
from jaxfuse.planner.search import plan
from jaxfuse.rewritten import Rewritten

_STEPS_PER_EFFORT = 4
# A variant is kept only if it takes the estimate down to this part.
_HELPS = 0.97


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Passes to give the planner, and the effort with which to recompute after them."""

    passes: tuple[Pass, ...]
    effort: float = 0

    def with_variant(self, variant: Pass) -> "Recipe":
        """The variant takes the place of its pass. Tiles come before all but skipping."""
        passes = [variant if type(each) is type(variant) else each for each in self.passes]
        if variant not in passes:
            first = int(bool(passes) and isinstance(passes[0], SelectToCond))
            passes.insert(first if isinstance(variant, TileRows) else len(passes), variant)
        return Recipe(tuple(passes))

    def __hash__(self) -> int:  # A user's pass needn't be hashable.
        return hash((*map(type, self.passes), self.effort))


class Recipes:
    """Plans one step with any recipe, and prices it without compiling."""

    def __init__(
        self, start: Rewritten, passes: Sequence[Pass], context: Context, strict: bool
    ) -> None:
        self._start, self._context, self._strict = start, context, strict
        self.usual = Recipe(tuple(passes))
        self._failed: set[str] = set()
        self._rewrites: dict[Recipe, Rewritten] = {}
        self._estimates: dict[Recipe, Estimate] = {}

    def rewrite(self, recipe: Recipe) -> Rewritten:
        if recipe not in self._rewrites:
            self._rewrites[recipe] = self._rewrite(recipe)
        return self._rewrites[recipe]

    def _rewrite(self, recipe: Recipe) -> Rewritten:
        start, passes = self._start, recipe.passes
        if recipe.effort:
            start = self.rewrite(Recipe(passes))
            # XLA's memory-saving scheduler puts weight gradients off, which keeps every copy alive.
            frugal = target_of(self._context).compiler.frugal_options
            options = {k: v for k, v in start.compiler_options.items() if k not in frugal}
            findings = tuple(
                (name, tuple(each for each in found if not each.message.startswith(SCHEDULES)))
                for name, found in start.findings
            )
            start = dataclasses.replace(start, compiler_options=options, findings=findings)
            passes = (Recompute(recipe.effort),)
        # A pass that failed has warned once, and is not tried again.
        working = [each for each in passes if type(each).__name__ not in self._failed]
        result = plan(start, working, self._context, self._strict)
        self._failed.update(result.passes_that("failed"))
        return result

    def estimate(self, recipe: Recipe) -> Estimate:
        if recipe not in self._estimates:
            rewritten = self.rewrite(recipe)
            jaxpr, options = inline_calls(rewritten.jaxpr), rewritten.compiler_options
            self._estimates[recipe] = estimate_in(self._context, jaxpr, options)
        return self._estimates[recipe]

    def size(self, recipe: Recipe) -> int:
        """The estimated temporaries."""
        return self.estimate(recipe).temporary_bytes

    def fastest(self, most: float, tried: Sequence[Recipe]) -> Recipe | None:
        """The fastest untried recipe whose size is within `most`, else the smallest."""
        fitting = []
        for recipe in self._without_recomputation():
            if recipe not in tried and self.size(recipe) <= most:
                fitting.append(recipe)
                if any(isinstance(each, TileRows) and each.tiles for each in recipe.passes):
                    break  # More tiles only take longer.
        if fitting and not any(each.effort for each in tried):
            return min(fitting, key=lambda each: self.estimate(each).seconds)
        effort = max(each.effort for each in tried)
        if not (rungs := [each for each in self._recomputations() if each.effort > effort]):
            return None if self._base in tried else self._base
        first = bisect.bisect_left(rungs, True, key=lambda each: self.size(each) <= most)
        return rungs[min(first, len(rungs) - 1)]

    def all(self) -> list[Recipe]:
        """Everything that `fastest` can return."""
        return [*self._without_recomputation(), *self._recomputations()]

    @functools.cached_property
    def _base(self) -> Recipe:
        """What recomputation is added to."""
        return [self.usual, *self._cumulative()][-1]

    def _recomputations(self) -> list[Recipe]:
        steps = range(1, MOST_EFFORT * _STEPS_PER_EFFORT + 1)
        rungs = [Recipe(self._base.passes, step / _STEPS_PER_EFFORT) for step in steps]
        return rungs if self.size(rungs[-1]) < self.size(self._base) else []

    def _helps(self, recipe: Recipe, over: Recipe) -> bool:
        return self.size(recipe) < _HELPS * self.size(over)

    def _without_recomputation(self) -> Iterator[Recipe]:
        # Tried only on its own: it mixes forward and backward work, which recomputation tells apart.
        for variant in ReleaseBuffers().variants():
            if self._helps(reordered := self.usual.with_variant(variant), self.usual):
                yield reordered
        yield from self._cumulative()

    def _cumulative(self) -> Iterator[Recipe]:
        """Each variant that lowers the estimate, on top of those before it."""
        best = self.usual
        # Outside loops, XLA places updates better than barriers do.
        has_loops = any(form_of(eqn) is Form.SCAN for eqn, _ in walk(self._start.jaxpr))
        tiling = next((each for each in best.passes if isinstance(each, TileRows)), TileRows())
        for offering in [ChainUpdates()] * has_loops + [tiling]:
            helped = False
            for variant in offering.variants():
                if self._helps(varied := best.with_variant(variant), best):
                    helped = True
                    yield (best := varied)
                elif helped:
                    break
