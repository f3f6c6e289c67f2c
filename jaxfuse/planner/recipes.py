"""The programs that a limit chooses among: the user's passes, with what saves memory on top."""

import dataclasses
import math
from collections.abc import Sequence

from jaxfuse.context import Context, Pass, estimate_in, live_flops, target_of
from jaxfuse.cost import Estimate
from jaxfuse.ir import inline_calls
from jaxfuse.passes import SelectToCond, TileRows
from jaxfuse.planner.search import plan
from jaxfuse.rewritten import Rewritten
from jaxfuse.transforms.offering import SCHEDULES
from jaxfuse.transforms.recompute import Offload, RecomputeAcross, RecomputeUnrolled, SegmentLoops
from jaxfuse.transforms.tile_rows.margins import CutMarginsFirst
from jaxfuse.transforms.tile_rows.regions import TileRegions

# A tile's own residuals take about so many times its largest value. Redoing them gains nothing.
_BUFFERS_OF_A_TILE = 8


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Passes to give the planner, and what follows them, in the order of these fields.

    Attributes:
        across: The effort with which loops and `shard_map`s recompute. `None` leaves them alone.
        segments: The bytes from which a loop's residuals are kept a segment at a time.
        regions: The sizes, in elements, of the values that are made a tile at a time.
        tile_bytes: What such a tile may take.
        with_loops: Whether loops may run inside those tiles.
        effort: That with which the rest recomputes.
        offload: The bytes from which residuals wait on the host.
    """

    passes: tuple[Pass, ...]
    across: int | None = None
    segments: float | None = None
    regions: tuple[int, ...] = ()
    tile_bytes: float = math.inf
    with_loops: bool = True
    effort: float = 0
    offload: float | None = None

    def with_variant(self, variant: Pass) -> "Recipe":
        """The variant takes the place of its pass. Tiles come before all but skipping."""
        passes = [variant if type(each) is type(variant) else each for each in self.passes]
        if variant not in passes:
            first = int(bool(passes) and isinstance(passes[0], SelectToCond))
            passes.insert(first if isinstance(variant, TileRows) else len(passes), variant)
        return Recipe(tuple(passes))

    def but(self, **changes: object) -> "Recipe":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    @property
    def extras(self) -> tuple[Pass, ...]:
        """The passes that follow the user's."""
        small = _BUFFERS_OF_A_TILE * self.tile_bytes if self.regions else 0
        extras = [
            self.across is not None and CutMarginsFirst(),
            self.across is not None and RecomputeAcross(self.across),
            self.segments is not None and SegmentLoops(self.segments),
            *(TileRegions((each,), self.tile_bytes, self.with_loops) for each in self.regions),
            self.effort > 0 and RecomputeUnrolled(self.effort, small),
            self.offload is not None and Offload(self.offload),
        ]
        return tuple(each for each in extras if not isinstance(each, bool))

    def __hash__(self) -> int:  # A user's pass needn't be hashable.
        return hash((*map(type, self.passes), self.extras))


class Recipes:
    """Plans one step with any recipe, and prices it without compiling."""

    def __init__(
        self, start: Rewritten, passes: Sequence[Pass], context: Context, strict: bool
    ) -> None:
        self.start, self.context, self._strict = start, context, strict
        self.usual = Recipe(tuple(passes))
        self.priced: dict[Recipe, Estimate] = {}
        self._failed: set[str] = set()
        self._rewrites: dict[tuple[Recipe, tuple[Pass, ...]], Rewritten] = {}
        self._estimates: dict[tuple[object, str], Estimate] = {}

    def rewrite(self, recipe: Recipe) -> Rewritten:
        return self._rewrite(Recipe(recipe.passes), recipe.extras)

    def program(self, recipe: Recipe) -> tuple[object, str]:
        """Equal for recipes that differ only in what changes nothing."""
        rewritten = self.rewrite(recipe)
        return rewritten.jaxpr, repr(rewritten.compiler_options)

    def estimate(self, recipe: Recipe) -> Estimate:
        if (key := self.program(recipe)) not in self._estimates:
            rewritten = self.rewrite(recipe)
            jaxpr, options = inline_calls(rewritten.jaxpr), rewritten.compiler_options
            self._estimates[key] = estimate_in(self.context, jaxpr, options)
        return self.priced.setdefault(recipe, self._estimates[key])

    def flops(self, recipe: Recipe) -> int:
        """For each device."""
        return live_flops(self.context, self.rewrite(recipe).jaxpr)

    def size(self, recipe: Recipe) -> int:
        """The estimated temporaries."""
        return self.estimate(recipe).temporary_bytes

    def _rewrite(self, base: Recipe, extras: tuple[Pass, ...]) -> Rewritten:
        if (base, extras) not in self._rewrites:
            start, passes = self.start, base.passes
            if extras:
                start, passes = self._rewrite(base, extras[:-1]), extras[-1:]
            result = self._plan(start, passes)
            if extras and result.jaxpr is not start.jaxpr and _recomputes(extras[-1]):
                result = self._without_frugal_scheduler(result)
            self._rewrites[base, extras] = result
        return self._rewrites[base, extras]

    def _plan(self, start: Rewritten, passes: Sequence[Pass]) -> Rewritten:
        # A pass that failed has warned once, and is not tried again.
        working = [each for each in passes if type(each).__name__ not in self._failed]
        result = plan(start, working, self.context, self._strict)
        self._failed.update(result.passes_that("failed"))
        return result

    def _without_frugal_scheduler(self, rewritten: Rewritten) -> Rewritten:
        """XLA's memory-saving scheduler puts weight gradients off, which keeps every copy alive."""
        frugal = target_of(self.context).compiler.frugal_options
        options = {k: v for k, v in rewritten.compiler_options.items() if k not in frugal}
        findings = tuple(
            (name, tuple(each for each in found if not each.message.startswith(SCHEDULES)))
            for name, found in rewritten.findings
        )
        *earlier, last = rewritten.stages
        stages = (*earlier, dataclasses.replace(last, compiler_options=options))
        return Rewritten(rewritten.jaxpr, options, findings, stages)


def _recomputes(each: Pass) -> bool:
    return isinstance(each, RecomputeAcross | RecomputeUnrolled)
