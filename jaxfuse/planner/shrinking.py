"""Finding, by estimate, the fastest recipe whose temporaries are within an aim.

It works from the peak: what is largest there is tiled, until the step fits. If that isn't enough,
more is recomputed. Then all that the aim can spare is taken out again, and tiles grow.
"""

import bisect
import functools
import math
from collections.abc import Iterator, Sequence

from jaxfuse import _jax
from jaxfuse.context import target_of
from jaxfuse.ir import Form, form_of, walk
from jaxfuse.passes import ChainUpdates, ReleaseBuffers, TileRows
from jaxfuse.planner.recipes import Recipe, Recipes
from jaxfuse.transforms.recompute import MOST_EFFORT

_STEPS_PER_EFFORT = 4
# A variant is kept only if it takes the estimate down to this part.
_HELPS = 0.97
# Tiling one of two equal peaks gains nothing at first, and may add this part.
_HARMLESS = 1.05
# The sizes of value that are tiled at most, and those that are tried at one peak.
_MOST_REGIONS, _TRIED_AT_A_PEAK = 6, 3
# While regions are chosen, a tile takes this part of the aim. A loop's residuals count from that one.
_FIRST_TILE, _LEAST_STACK = 1 / 64, 1 / 8
# A recipe that takes no more time than this part of the usual one ends the search.
_FREE = 1.02
# Tiles that take no more than this part aren't set against recomputation.
_CHEAP = 1.1
# The smallest recipes lie so close together by estimate that all are worth compiling.
_FINALISTS, _NEAR_THE_SMALLEST = 4, 1.3


class Shrinker:
    def __init__(self, recipes: Recipes, offload: bool) -> None:
        self.recipes, self._size = recipes, recipes.size
        self._offloads = offload and bool(target_of(recipes.context).host_bandwidth)
        forms = {form_of(eqn) for eqn, _ in walk(recipes.start.jaxpr)}
        self._has_loops = Form.SCAN in forms
        # Tiles of the whole batch gather all weights at once. A compilation may show that they do harm.
        self.tiles_the_batch = True

    def fastest(self, aim: float) -> Recipe | None:
        """`None` if nothing is estimated to be that small."""
        usual, found = self.recipes.estimate(self.recipes.usual), []
        for recipe in self._fitting(aim):
            found.append(recipe)
            if self._seconds(recipe) <= _FREE * usual.seconds:
                break
        return min(found, key=self._seconds, default=None)

    @functools.cached_property
    def smallest(self) -> list[Recipe]:
        """The few with the least temporaries, whatever they cost. No limit has a say in them."""
        found = list(self._variants())
        for base in dict.fromkeys([self._untiled, *found[-1:]]):
            aim = self._size(base) / 8
            for lever in self._levers(base, aim):
                deepest = self._with_regions(_with_effort(lever, MOST_EFFORT), 0)
                tile_bytes = min(_tile_for(self._size(deepest)), deepest.tile_bytes)
                deepest = deepest.but(tile_bytes=tile_bytes)
                found += [_with_effort(deepest, effort) for effort in (0, MOST_EFFORT // 2)]
                found += [self._with_regions(each, 0) for each in (deepest.but(effort=0), deepest)]
        ranked = sorted(
            [self.recipes.usual, *found], key=lambda r: (self._size(r), self._seconds(r))
        )
        distinct = {(self._size(each), self._seconds(each)): each for each in reversed(ranked)}
        most = _NEAR_THE_SMALLEST * self._size(ranked[0])
        return [each for each in reversed(distinct.values()) if self._size(each) <= most][
            :_FINALISTS
        ]

    def widened(self, recipe: Recipe) -> Recipe | None:
        """The recipe with what would be tiled next, in tiles no larger than its own."""
        fine = recipe.but(tile_bytes=_tile_for(self._size(recipe)))
        regions = self._with_regions(fine, _HELPS * self._size(fine)).regions
        if regions == recipe.regions:
            return None
        return self.in_fewest_tiles(fine.but(regions=regions), self._size(recipe))

    def _seconds(self, recipe: Recipe) -> float:
        return self.recipes.estimate(recipe).seconds

    def _fitting(self, aim: float) -> Iterator[Recipe]:
        """The best of each family of recipes, those that recompute least first."""
        last, fits = self._untiled, False
        for last in self._variants():
            if self._size(last) <= aim:
                fits = True
                yield last
                if _tiles_the_batch(last):
                    break  # More tiles only take longer.
        for base in dict.fromkeys([self._untiled, last]):
            for lever in self._levers(base, aim):
                if recipe := self._shrunk(lever, aim):
                    fits = True
                    yield recipe
            if fits:
                return

    def _levers(self, base: Recipe, aim: float) -> Iterator[Recipe]:
        """The base alone, with its long loops in segments, and with residuals on the host."""
        yield (plain := base.but(across=0, tile_bytes=_tile_for(aim)))
        least = _power_of_two(_LEAST_STACK * aim)
        for lever in ["segments"] * self._has_loops + ["offload"] * self._offloads:
            if self._differ(varied := plain.but(**{lever: least}), plain):
                yield varied
        if (
            self._has_loops
            and self._offloads
            and self._size(plain) > _jax.gpu_allocator().pinned_bytes
        ):
            yield plain.but(
                segments=least, offload=least
            )  # The host can't hold all of them either.

    def _differ(self, first: Recipe, second: Recipe) -> bool:
        return self.recipes.program(first) != self.recipes.program(second)

    def _shrunk(self, lever: Recipe, aim: float) -> Recipe | None:
        tiled = self._with_regions(lever, aim)
        found = [self._trimmed(tiled, aim)] if self._size(tiled) <= aim else []
        if found and self._seconds(found[0]) <= _CHEAP * self._seconds(self.recipes.usual):
            return found[0]
        if self._size(deepest := self._with_regions(_with_effort(lever, MOST_EFFORT), aim)) <= aim:
            # More regions may spare effort.
            tops = [deepest] if found else [deepest, self._with_regions(deepest, 0)]
            steps = range(1, MOST_EFFORT * _STEPS_PER_EFFORT + 1)
            for top in dict.fromkeys(tops):
                ladder = [_with_effort(top, step / _STEPS_PER_EFFORT) for step in steps]
                found.append(self._trimmed(self._first_within(ladder, aim), aim))
        return min(found, key=self._seconds, default=None)

    def _first_within(self, rungs: Sequence[Recipe], aim: float) -> Recipe:
        """The last must be within the aim."""
        fits = lambda each: self._size(each) <= aim
        return rungs[bisect.bisect_left(rungs, True, hi=len(rungs) - 1, key=fits)]

    def _with_regions(self, recipe: Recipe, aim: float) -> Recipe:
        """Tiles the largest values at the peak, again and again, until the aim is met."""
        best = recipe
        while self._size(best) > aim and len(recipe.regions) < _MOST_REGIONS:
            before, chosen = self._size(recipe), None
            for elements in self._heaviest(recipe):
                wider = recipe.but(regions=(*recipe.regions, elements))
                if not self._tiles_more(wider) or self._size(wider) > _HARMLESS * before:
                    continue
                chosen = chosen or wider
                if self._size(wider) < _HELPS * before:
                    chosen = wider
                    break
            if chosen is None:
                break
            recipe = chosen
            best = recipe if self._size(recipe) < min(self._size(best), before) else best
        return best

    def _tiles_more(self, recipe: Recipe) -> bool:
        tiled = recipe.but(effort=0, offload=None)
        return self._differ(tiled, tiled.but(regions=recipe.regions[:-1]))

    def _heaviest(self, recipe: Recipe) -> list[int]:
        """The sizes, in elements, of the values that take the most at the peak and are no tiles."""
        sizes = self.recipes.estimate(recipe).timeline.heaviest_sizes(2 * recipe.tile_bytes)
        return [each for each in sizes if each not in recipe.regions][:_TRIED_AT_A_PEAK]

    def _trimmed(self, recipe: Recipe, aim: float) -> Recipe:
        """Without what the aim can spare, and in the fewest tiles."""

        def lighter(other: Recipe) -> Recipe:
            gains = self._size(other) <= aim and self._seconds(other) <= self._seconds(recipe)
            return other if gains else recipe

        around_loops = recipe.but(with_loops=not (self._has_loops and recipe.regions))
        if self._seconds(around_loops) < _HELPS * self._seconds(recipe):
            recipe = lighter(around_loops)
        recipe = lighter(recipe.but(effort=0))
        recipe = lighter(recipe.but(across=0))
        for elements in recipe.regions:
            recipe = lighter(recipe.but(regions=tuple(n for n in recipe.regions if n != elements)))
        return self.in_fewest_tiles(recipe, aim)

    def in_fewest_tiles(self, recipe: Recipe, aim: float) -> Recipe:
        """The recipe must be within the aim."""
        if not recipe.regions:
            return recipe
        doublings = range(round(-math.log2(_FIRST_TILE)), -1, -1)
        ladder = [recipe.but(tile_bytes=recipe.tile_bytes * 2**n) for n in doublings]

        def fits(rung: Recipe) -> bool:
            """A tile may be as large as a whole value, which is then left as it is."""
            prefixes = (rung.but(regions=rung.regions[: n + 1]) for n in range(len(rung.regions)))
            return self._size(rung) <= aim and all(map(self._tiles_more, prefixes))

        return ladder[bisect.bisect_left(ladder, True, hi=len(ladder) - 1, key=fits)]

    @functools.cached_property
    def _untiled(self) -> Recipe:
        """What regions and recomputation are added to."""
        usual = self.recipes.usual
        # Outside loops, XLA places updates better than barriers do.
        variants = ChainUpdates().variants() if self._has_loops else ()
        varied = (usual.with_variant(variant) for variant in variants)
        return min([usual, *(each for each in varied if self._helps(each, usual))], key=self._size)

    def _helps(self, recipe: Recipe, over: Recipe) -> bool:
        return self._size(recipe) < _HELPS * self._size(over)

    def _variants(self) -> Iterator[Recipe]:
        """Settings of the user's passes that lower the estimate, and recompute nothing."""
        usual = self.recipes.usual
        # Tried only on its own: it mixes forward and backward work, which recomputation tells apart.
        for variant in ReleaseBuffers().variants():
            if self._helps(reordered := usual.with_variant(variant), usual):
                yield reordered
        yield (best := self._untiled)
        tiling = next((each for each in best.passes if isinstance(each, TileRows)), TileRows())
        misses = 0
        for variant in tiling.variants() if self.tiles_the_batch else ():
            if self._helps(varied := best.with_variant(variant), best):
                yield (best := varied)
            elif best is not self._untiled or (misses := misses + 1) == _TRIED_AT_A_PEAK:
                break


def _tiles_the_batch(recipe: Recipe) -> bool:
    return any(isinstance(each, TileRows) and each.tiles for each in recipe.passes)


def _with_effort(recipe: Recipe, effort: float) -> Recipe:
    return recipe.but(across=math.ceil(effort), effort=effort)


def _tile_for(aim: float) -> float:
    return _power_of_two(_FIRST_TILE * aim)


def _power_of_two(count: float) -> int:
    """Rounded down, so that near aims share their recipes."""
    return 1 << max(int(count), 1).bit_length() - 1
