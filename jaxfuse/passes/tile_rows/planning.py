"""Which stretch to tile, and into how many tiles."""

import dataclasses
import math
from collections.abc import Collection

from jax.extend.core import Var

from jaxfuse.graph import Timeline, nbytes
from jaxfuse.graph.tiles import CUSTOM_VJP_UNDER_TRANSFORMATION, holds_custom_vjp
from jaxfuse.passes.tile_rows.candidates import Candidate, candidates
from jaxfuse.passes.tile_rows.sharding import Shardings, Split, runs_in_shard

# Unforced, on a CPU: smaller programs are left alone, and a tile should be about this large.
LEAST_PEAK = 128 << 20
_TILE_BYTES = 100 << 20
# Two tiles, with the sums beside them, leave over half of the peak.
_FEWEST_TILES, _MOST_TILES = 4, 64
# The part of the peak that may remain, unforced and forced.
_ENOUGH, _ENOUGH_FORCED = 0.6, 0.9
# Peaks within these factors are a tie. Unforced it goes to the shorter stretch, which is faster
# since small operations gain nothing from being cut. Forced it goes to the one that was tried first.
_TIE, _TIE_FORCED = 1.5, 1.1


@dataclasses.dataclass(frozen=True)
class Plan:
    candidate: Candidate
    tiles: int
    split: Split | None
    peak: int
    pays: bool

    @property
    def is_possible(self) -> bool:
        return self.tiles > 1


def plan(
    timeline: Timeline,
    tiles: int | None,
    shardings: Shardings | None,
    untiled: Collection[Var],
    nested: bool,
) -> Plan | str:
    """The plan with the lowest peak if one pays, else the one that tiles the most; or why none.

    Only stretches whose values are all among `untiled` count, so that none is tiled twice.
    """
    plans = []
    sharded = shardings is not None and not shardings.all_replicated
    why_none = "there is no intermediate to tile"
    if sharded:
        why_none = "no sharded dimension leaves each device several rows of its own"
    for candidate in candidates(timeline) if timeline.graph.eqns else ():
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
            plans.append(_plan_for(candidate, tiles, split))
    if not plans:
        return why_none
    if paying := [each for each in plans if each.pays]:
        least = min(each.peak for each in paying)
        tied = [each for each in paying if each.peak <= least * (_TIE_FORCED if tiles else _TIE)]
        return tied[0] if tiles else min(tied, key=lambda each: len(each.candidate.stretch.flows))
    possible = [each for each in plans if each.is_possible]
    return max(possible, key=lambda each: each.candidate.shrinking_bytes, default=plans[0])


def _plan_for(candidate: Candidate, forced: int | None, split: Split | None) -> Plan:
    before, shards = candidate.timeline.peak, split.shards if split else 1
    has_rows = any(isinstance(part, int) for part in candidate.stretch.parts.values())
    if not has_rows or not candidate.shrinking_bytes:
        return Plan(candidate, 1, split, before, pays=False)
    tiles = forced or _tiles_that_pay(candidate, shards)
    peak = candidate.peak(tiles, shards)
    return Plan(
        candidate, tiles, split, peak, peak <= before * (_ENOUGH_FORCED if forced else _ENOUGH)
    )


def _tiles_that_pay(candidate: Candidate, shards: int) -> int:
    """Each tile reads the weights again and adds to their gradients. That must stay the lesser cost."""
    stretch, timeline = candidate.stretch, candidate.timeline
    stored = [
        v for v, part in stretch.parts.items() if type(part) is int and v in timeline.last_read
    ]
    traffic = 2 * max(sum(map(nbytes, stored)), candidate.shrinking_bytes) // shards
    per_tile = sum(map(nbytes, candidate.whole_inputs)) + 3 * sum(candidate.sums)
    rows = stretch.rows // shards
    wanted = max(math.ceil(candidate.shrinking_bytes / shards / _TILE_BYTES), _FEWEST_TILES)
    most = min(wanted, traffic // max(per_tile, 1), rows, _MOST_TILES)
    # Rows left over need a second copy of the stretch, which takes as long again to compile.
    return next((n for n in range(most, most // 2, -1) if rows % n == 0), max(most, 1))
