"""Compiling candidates until one fits. Each compilation corrects the estimates for the next."""

import dataclasses
from collections.abc import Callable, Iterator

import jax
from tqdm import tqdm

from jaxfuse.arguments import format_bytes, format_flops
from jaxfuse.context import Finding
from jaxfuse.cost.compiled import peak_bytes, temporary_bytes
from jaxfuse.cost.compiling import Refusal
from jaxfuse.cost.traffic import bytes_sent
from jaxfuse.planner.choice import Choice, Measured
from jaxfuse.planner.recipes import Recipe
from jaxfuse.planner.shrinking import Shrinker
from jaxfuse.rewritten import Rewritten

_GUIDED_TRIES = 4
# Each miss aims lower than the estimate alone would: by this part, or by that of what is to be saved.
_MARGIN, _OVERSHOOT = 0.03, 0.05
# Tiles are estimated well. So many times the estimate means that something untiled is the real peak.
_SURPRISE = 1.25
# The usual program isn't compiled if it is estimated to take so many times the limit.
_HOPELESS = 4
# A candidate that sends more than this part of the usual bytes is a last resort.
_TRAFFIC = 1.1
# Peaks within this part of the least are equal, and the fastest wins.
_NEAR_EQUAL = 1.02
# A candidate that may fit too is worth a compilation if it takes this part of the time or the FLOPs.
_FASTER = 0.96
_PROGRESS_AFTER_SECONDS = 5

Compile = Callable[[Rewritten], jax.stages.Compiled | Refusal]


@dataclasses.dataclass(frozen=True)
class Miss:
    """No candidate fits. `least` is what the smallest takes, unless the compiler refused them all."""

    smallest: Choice
    least: Measured | Refusal


class Fitter:
    """Depends on no timing, so every process comes to the same program."""

    def __init__(self, shrinker: Shrinker, compile_: Compile) -> None:
        self._shrinker, self._recipes, self._compile = shrinker, shrinker.recipes, compile_
        self._tries: dict[object, Measured | Refusal] = {}
        self._progress: tqdm | None = None

    def fits_as_it_is(self, limit: int) -> bool:
        usual = self._recipes.usual
        if self._recipes.estimate(usual).peak_bytes > _HOPELESS * limit:
            return False
        return isinstance(found := self._try(usual), Measured) and found.peak <= limit

    def within(self, limit: int) -> Choice | Miss:
        """The first candidate whose compiled peak is within `limit`."""
        with self._showing(f"in {format_bytes(limit)}"):
            outcome = f"fits in {format_bytes(limit)}"
            if fitting := self._fitting(limit):
                return self._chosen(self._relaxed(fitting, limit), outcome)
            miss = self._least()
            fits = isinstance(miss.least, Measured) and miss.least.peak <= limit
            return self._chosen(miss.smallest.recipe, outcome) if fits else miss

    def _fitting(self, limit: int) -> Recipe | None:
        fitting = []
        for recipe in self._candidates(limit):
            if isinstance(found := self._try(recipe), Measured) and found.peak <= limit:
                fitting.append(recipe)
                if not self._sends_more(found) or not self._shrinker.tiles_the_batch:
                    break
                self._shrinker.tiles_the_batch = False
        return min(fitting, key=lambda each: self._measured(each).sent, default=None)

    def least(self) -> Choice | Miss:
        """The lowest peak, and among near equals the fastest."""
        with self._showing("in as little as it can"):
            if isinstance((miss := self._least()).least, Refusal):
                return miss
            most = _NEAR_EQUAL * miss.least.peak
            aim = self._aim(smallest := miss.smallest.recipe, most)
            rivals = [
                smallest,
                self._shrinker.in_fewest_tiles(smallest, aim),
                *self._shrinker.smallest,
                *filter(None, [self._shrinker.fastest(aim)]),
            ]
            rivals.sort(key=lambda each: self._recipes.estimate(each).seconds)
            fits = lambda found: isinstance(found, Measured) and found.peak <= most
            return self._chosen(
                next(r for r in rivals if fits(self._try(r))), "is the least in reach"
            )

    def _showing(self, goal: str) -> tqdm:
        title = f"jaxfuse: fitting the step {goal}"
        self._progress = tqdm(desc=title, unit="try", delay=_PROGRESS_AFTER_SECONDS, leave=False)
        return self._progress

    def _candidates(self, limit: int) -> Iterator[Recipe]:
        """The likeliest first. Each is chosen by what the one before it came to."""
        recipe: Recipe | None = self._recipes.usual
        usual = self._recipes.estimate(self._recipes.usual)
        if usual.peak_bytes > _HOPELESS * limit and usual.held_bytes < limit:
            recipe = self._shrinker.fastest((limit - usual.held_bytes) * (1 - _MARGIN))
        for number in range(1, _GUIDED_TRIES + 1):
            if recipe is None:
                break
            yield recipe
            if isinstance(last := self._try(recipe), Measured) and last.held > limit:
                break
            if number < _GUIDED_TRIES:
                recipe = self._after(recipe, limit, number)
        yield from self._finalists()

    def _after(self, missed: Recipe, limit: int, misses: int) -> Recipe | None:
        last, size, aim = self._try(missed), self._recipes.size(missed), self._aim(missed, limit)
        surprising = isinstance(last, Measured) and last.temporaries > _SURPRISE * size
        if missed.regions and surprising and (wider := self._shrinker.widened(missed)):
            return wider
        return self._shrinker.fastest(
            aim - misses * min(_MARGIN * aim, _OVERSHOOT * abs(size - aim))
        )

    def _relaxed(self, fitting: Recipe, limit: int) -> Recipe:
        """A miss may have pushed the aim further down than the limit asks for."""
        seconds = lambda recipe: self._recipes.estimate(recipe).seconds
        # The estimate may err at a peak that larger tiles don't touch, so it is trusted first.
        aim = max(limit - self._measured(fitting).held, self._aim(fitting, limit)) * (1 - _MARGIN)
        while fitting.regions and len(self._tries) <= _GUIDED_TRIES:
            looser = self._shrinker.in_fewest_tiles(fitting, aim)
            time, flops = (of(looser) / (of(fitting) or 1) for of in (seconds, self._recipes.flops))
            if time > 1 or min(time, flops or 1) > _FASTER:
                break
            found = self._try(looser)
            if isinstance(found, Measured) and found.peak <= limit:
                return fitting if self._sends_more(found) else looser
            aim = min(self._aim(looser, limit), self._recipes.size(looser) - 1)
        return fitting

    def _aim(self, tried: Recipe, limit: float) -> float:
        """The estimated temporaries that would just fit, if the estimate errs as it did here."""
        last, estimate = self._try(tried), self._recipes.estimate(tried)
        if isinstance(last, Refusal):  # There is no figure to correct the estimate with.
            return min(estimate.temporary_bytes / 2, limit - estimate.held_bytes)
        return estimate.temporary_bytes * (limit - last.held) / max(last.temporaries, 1)

    def _finalists(self) -> list[Recipe]:
        """Compiled peaks don't always fall in order, so the usual program is mostly among them."""
        recipes, smallest = self._recipes, self._shrinker.smallest
        hopeless = recipes.size(recipes.usual) > _HOPELESS * recipes.size(smallest[0])
        return smallest if hopeless else [*smallest, recipes.usual]

    def _least(self) -> Miss:
        """It doesn't depend on the limit that failed, so the least peak can be had again."""
        tried = [(recipe, self._try(recipe)) for recipe in self._finalists()]
        compiled = [(recipe, found) for recipe, found in tried if isinstance(found, Measured)]
        recipe, least = min(compiled, key=lambda each: each[1].peak) if compiled else tried[0]
        while isinstance(least, Measured) and (lower := self._fitting(least.peak - 1)):
            recipe, least = lower, self._measured(lower)
        return Miss(self._choice(recipe, []), least)

    def _try(self, recipe: Recipe) -> Measured | Refusal:
        if (key := self._recipes.program(recipe)) not in self._tries:
            compiled = self._compile(self._recipes.rewrite(recipe))
            if isinstance(compiled, Refusal):
                self._tries[key] = compiled
            else:
                sent = bytes_sent(compiled.as_text() or "")
                self._tries[key] = Measured(peak_bytes(compiled), temporary_bytes(compiled), sent)
            if self._progress is not None:
                self._progress.update()
        return self._tries[key]

    def _measured(self, recipe: Recipe) -> Measured:
        found = self._try(recipe)
        assert isinstance(found, Measured)
        return found

    @property
    def _usual(self) -> Measured | Refusal | None:
        return self._tries.get(self._recipes.program(self._recipes.usual))

    def _sends_more(self, found: Measured) -> bool:
        return isinstance(self._usual, Measured) and found.sent > _TRAFFIC * self._usual.sent

    def _chosen(self, recipe: Recipe, outcome: str) -> Choice:
        recipes, found, usual = self._recipes, self._measured(recipe), self._usual
        fits = f"the compiled peak of {format_bytes(found.peak)} {outcome}"
        if found is usual:
            return self._choice(recipe, [Finding("declined", f"{fits} already")])
        before, after = (recipes.flops(each) for each in (recipes.usual, recipe))
        start = f"an estimated {format_bytes(recipes.estimate(recipes.usual).peak_bytes)}"
        if usual:
            start = (
                "a step that didn't compile"
                if isinstance(usual, Refusal)
                else format_bytes(usual.peak)
            )
        count = "1 compilation" if len(self._tries) == 1 else f"{len(self._tries)} compilations"
        message = (
            f"{fits}, from {start}, after {count}, for {format_flops(max(after - before, 0))} "
            f"more ({after / max(before, 1):.2f}x)"
        )
        notes = [
            f"the compiler refused a candidate as too large: {each.message}"
            for each in self._tries.values()
            if isinstance(each, Refusal)
        ]
        if isinstance(usual, Measured) and self._sends_more(found):
            sent = (format_bytes(each.sent) for each in (found, usual))
            notes.append(
                "nothing that sends less fits: each device sends {} in place of {}".format(*sent)
            )
        findings = [Finding("applied", message), *(Finding("declined", each) for each in notes)]
        return self._choice(recipe, findings)

    def _choice(self, recipe: Recipe, findings: list[Finding]) -> Choice:
        rewritten = self._recipes.rewrite(recipe)
        rewritten = rewritten.noting("memory_limit", findings) if findings else rewritten
        compiled = {key: each for key, each in self._tries.items() if isinstance(each, Measured)}
        return Choice(recipe, rewritten, self._shrinker, compiled)
