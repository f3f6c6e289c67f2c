"""Which stretch to offer, and in how many tiles."""

import dataclasses
from collections.abc import Collection, Sequence

from jax.extend.core import Var

from jaxfuse.cost import Estimate
from jaxfuse.cost.tiling import Tiling
from jaxfuse.ir import Graph
from jaxfuse.transforms.offering import Terms
from jaxfuse.transforms.shards import Split, runs_in_shard
from jaxfuse.transforms.tile_rows.candidates import Candidate, candidates
from jaxfuse.transforms.tile_rows.sharding import StatedShardings
from jaxfuse.transforms.tiles import CUSTOM_VJP_UNDER_TRANSFORMATION, holds_custom_vjp

MOST_TILES = 64


@dataclasses.dataclass(frozen=True)
class Plan:
    candidate: Candidate
    split: Split | None
    tiles: int = 1
    shrinking_bytes: int = 0
    score: float = 0
    pays: bool = False

    @property
    def is_possible(self) -> bool:
        return self.tiles > 1


def plan(
    graph: Graph,
    whole: Estimate,
    tiles: int | None,
    terms: Terms,
    shardings: StatedShardings | None,
    untiled: Collection[Var],
    nested: bool,
) -> Plan | str:
    """The best plan that pays, else the one that tiles the most; or why there is none.

    Only stretches whose values are all among `untiled` count, so that none is tiled twice.
    """
    plans = []
    sharded = shardings is not None and not shardings.all_replicated
    why_none = "there is no intermediate to tile"
    if sharded:
        why_none = "no sharded dimension leaves each device several rows of its own"
    for candidate in candidates(graph, whole.timeline) if graph.eqns else ():
        split = None
        if shardings is not None and sharded:
            split = shardings.split_of(candidate.spread, candidate.stretch.rows)
        if split and not runs_in_shard(candidate.stretch):
            why_none = "the stretch holds a while loop, shard_map or placement for the whole mesh"
            continue
        if nested and holds_custom_vjp(candidate.stretch):
            why_none = CUSTOM_VJP_UNDER_TRANSFORMATION
            continue
        if (split or not sharded) and all(var in untiled for var in candidate.stretch.parts):
            plans.append(_plan_for(candidate, split, whole, tiles, terms))
    if not plans:
        return why_none
    if paying := [each for each in plans if each.pays]:
        return terms.pick(paying, [each.score for each in paying])
    possible = [each for each in plans if each.is_possible]
    return max(possible, key=lambda each: each.shrinking_bytes, default=plans[0])


def _plan_for(
    candidate: Candidate, split: Split | None, whole: Estimate, forced: int | None, terms: Terms
) -> Plan:
    stretch, shards = candidate.stretch, split.shards if split else 1
    tiling = Tiling(stretch, whole, terms.target, shards)
    has_rows = any(isinstance(part, int) for part in stretch.parts.values())
    if not has_rows or not tiling.shrinking_bytes:
        return Plan(candidate, split)

    def score(tiles: int) -> float:
        return terms.score(tiling.seconds(tiles), whole.held_bytes, tiling.temporary_bytes(tiles))

    counts = [forced] if forced else _counts(stretch.rows // shards)
    tiles = terms.pick(counts, list(map(score, counts)))
    before = whole.timeline.gross_peak
    pays = terms.is_worth_saving(before, before - tiling.temporary_bytes(tiles))
    return Plan(candidate, split, tiles, tiling.shrinking_bytes, score(tiles), pays)


def _counts(rows: int) -> Sequence[int]:
    """Rows left over need a second copy of the stretch, which takes as long again to compile."""
    every = range(2, min(rows, MOST_TILES) + 1)
    # So a count that leaves some is tried only where none up to twice as large divides the rows.
    dividing = [count for count in every if rows % count == 0]
    near = lambda count: any(count / 2 < each < 2 * count for each in dividing)
    return [count for count in every if count in dividing or not near(count)]
