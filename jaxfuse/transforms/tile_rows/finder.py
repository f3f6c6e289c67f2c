"""Which loops to offer, and in how many tiles."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxfuse.analysis.shardings import Shardings
from jaxfuse.context import Context, on_one_device, shardings_in
from jaxfuse.cost.tiling import Preview
from jaxfuse.ir import LOOPS, Form, Graph, Scope, form_of, walk
from jaxfuse.ir.scopes import rewrite_bodies
from jaxfuse.objective import Objective, first_of_the_best
from jaxfuse.transforms.actions import ASK_FOR_A_LIMIT, Action, Finder
from jaxfuse.transforms.preparing import prepared
from jaxfuse.transforms.tile_rows import Cut, TileAlong, obstacle_to
from jaxfuse.transforms.tile_rows.candidates import Candidate, candidates
from jaxfuse.transforms.tile_rows.mixing import report_mixers
from jaxfuse.transforms.tile_rows.regions import TileRegions
from jaxfuse.transforms.tile_rows.sharding import UNSEEN, why_no_tiles

MOST_TILES = 64
_NOTHING = "there is no intermediate to tile"
# A body gets so many loops at most, and so many actions are offered at one peak.
_MOST_LOOPS, _OFFERS = 4, 2
# Each region costs a walk and an estimate, so the temporaries must take this part of the step's time.
_WORTH_REGIONS = 0.05
# If tiles are forced, bytes alone decide. They are rough, and this part of them is the least that counts.
_ROUGHLY = 0.1


class _Offer(NamedTuple):
    candidate: Candidate
    tiles: int = 1
    shrinking_bytes: int = 0
    score: float = 0
    pays: bool = False


@dataclasses.dataclass(frozen=True)
class TileFinder(Finder):
    """Offers loops that repeat nothing, and unless the `tiles` are given, regions too.

    Attributes:
        loops: How many more of the first kind a body may get.
        untiled: The values that were there before any tiles. `None` while there are none.
    """

    tiles: int | None
    loops: int = _MOST_LOOPS
    untiled: frozenset[Var] | None = None

    @property
    def is_forced(self) -> bool:
        return self.tiles is not None

    def after(self, action: Action, before: ClosedJaxpr) -> Finder:
        untiled = self.untiled or frozenset(var for eqn, _ in walk(before) for var in eqn.outvars)
        return TileFinder(self.tiles, (self.loops - 1) * isinstance(action, TileAlong), untiled)

    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterator[Action]:
        target, share = objective.target, 0.0
        if not self.is_forced and target.resident_bytes < math.inf:
            whole = objective.estimate(jaxpr)
            share = target.seconds_to_hold(whole.timeline.gross_peak) / (whole.seconds or 1)
        if not (self.is_forced or share or self.untiled):  # Then tiles would only add work.
            context.declined(
                "tiling would save memory, but may cost time here", hint=ASK_FOR_A_LIMIT
            )
        cuts = []
        if self.loops and (self.is_forced or share):
            ready = prepared(jaxpr, context)
            own = dataclasses.replace(context, findings=[]) if self.untiled else context
            if cuts := self._cuts(ready, Scope(), shardings_in(own, ready), own, objective):
                yield TileAlong(tuple(cuts))
        if share > _WORTH_REGIONS:
            sizes = whole.timeline.heaviest_sizes(target.cache_bytes)
            yield from (TileRegions((each,)) for each in sizes[: _OFFERS - bool(cuts)])

    def _is_new(self, eqn: JaxprEqn) -> bool:
        return bool(self.untiled and form_of(eqn) and self.untiled.isdisjoint(eqn.outvars))

    def _cuts(
        self,
        jaxpr: ClosedJaxpr,
        scope: Scope,
        shardings: Shardings,
        context: Context,
        objective: Objective,
    ) -> list[Cut]:
        """The one that lowers this jaxpr's peak. Failing that, those inside its loops and calls."""
        is_tiled, inner = any(map(self._is_new, jaxpr.eqns)), list[Cut]()
        best: _Offer | str = _NOTHING
        if is_tiled or not self.untiled:
            best = self._best(jaxpr, scope, shardings, context, objective)
        if not isinstance(best, str) and best.pays:
            return [_cut(best, scope)]
        inside = dataclasses.replace(context, findings=[])

        def visit(body: ClosedJaxpr, own: Scope) -> ClosedJaxpr:
            inner.extend(self._cuts(body, own, shardings, inside, objective))
            return body

        if not is_tiled:
            rewrite_bodies(jaxpr, scope, visit)
        if inner or self.untiled:
            context.findings += inside.findings
        elif isinstance(best, str):
            context.declined(best)
        elif best.tiles > 1 and self.tiles and not scope.within(*LOOPS, Form.COND, Form.CHECKPOINT):
            return [_cut(best, scope)]
        elif not report_mixers(best.candidate.loop.graph, best.candidate.spread, context):
            reason = "no loop over independent rows would lower the peak enough"
            context.declined(reason, hint=None if self.tiles else TileAlong.hint)
        return inner

    def _best(
        self,
        jaxpr: ClosedJaxpr,
        scope: Scope,
        shardings: Shardings,
        context: Context,
        objective: Objective,
    ) -> _Offer | str:
        """The best that pays, else the one that tiles the most; or why there is none."""
        if reason := why_no_tiles(jaxpr, scope, shardings, context):
            return reason
        if scope.parents and not on_one_device(context, scope):
            return UNSEEN
        whole = objective.estimate(jaxpr, is_body=bool(scope.parents))
        if not self.is_forced and not objective.target.seconds_to_hold(whole.timeline.gross_peak):
            return "what is left is too small to gain time from tiles"
        offers, reason, peak = [], _NOTHING, whole.timeline.peak_kernel
        if not jaxpr.eqns or (
            self.untiled and (not peak or self._is_new(jaxpr.eqns[peak.root.owner]))
        ):
            return reason
        for each in candidates(Graph(jaxpr), whole.timeline):
            preview = Preview(each.loop, objective.target, shardings, gathers=True, whole=whole)
            if obstacle := obstacle_to(preview, scope, context):
                reason = obstacle if preview.mesh_axes or reason is _NOTHING else reason
            elif not any(self._is_new(jaxpr.eqns[index]) for index in each.loop.rules):
                offers.append(self._offer(each, preview, objective))
        if paying := [each for each in offers if each.pays]:
            return first_of_the_best(paying, lambda each: each.score, *[_ROUGHLY] * self.is_forced)
        return max(offers, key=lambda each: each.shrinking_bytes, default=reason)

    def _offer(self, candidate: Candidate, preview: Preview, objective: Objective) -> _Offer:
        if not candidate.loop.tiled or not preview.shrinking_bytes:
            return _Offer(candidate)
        whole, size = preview.whole, preview.temporary_bytes
        before = whole.timeline.gross_peak
        if self.tiles:
            pays = before - size(self.tiles) >= max(_ROUGHLY * before, 1)
            return _Offer(candidate, self.tiles, preview.shrinking_bytes, size(self.tiles), pays)
        score = lambda n: objective.score(preview.whole_seconds(n), whole.held_bytes + size(n))
        tiles = first_of_the_best(_counts(candidate.loop.rows // preview.shards), score)
        pays = objective.is_worth_saving(before, before - size(tiles))
        return _Offer(candidate, tiles, preview.shrinking_bytes, score(tiles), pays)


def _cut(offer: _Offer, scope: Scope) -> Cut:
    (var, axis), graph = offer.candidate.seed, offer.candidate.loop.graph
    result = graph.eqns[index := graph.producer[var]].outvars.index(var)
    return Cut(scope.site(index), result, axis, offer.candidate.is_core, offer.tiles)


def _counts(rows: int) -> list[int]:
    """Rows left over need a second copy of the equations, which takes as long again to compile."""
    every = range(2, min(rows, MOST_TILES) + 1)
    # So a count that leaves some is tried only where none up to twice as large divides the rows.
    dividing = [count for count in every if rows % count == 0]
    near = lambda count: any(count / 2 < each < 2 * count for each in dividing)
    return [count for count in every if count in dividing or not near(count)]
