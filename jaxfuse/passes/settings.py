"""From a user's list of passes to the settings that the planner gets."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr

from jaxfuse.context import Context, Pass
from jaxfuse.passes import (
    ChainUpdates,
    FuseAttention,
    ReleaseBuffers,
    SafeWhere,
    SelectToCond,
    SimplifyProducts,
    SkipMasked,
    TileRows,
    default_passes,
)
from jaxfuse.passes.base import BuiltIn
from jaxfuse.planner.search import Search
from jaxfuse.planner.shrinking import Shrinker
from jaxfuse.transforms.actions import Finder, Forced
from jaxfuse.transforms.preparing.margins import CutMarginsFirst
from jaxfuse.transforms.recompute.across import JoinShardMaps, RecomputeAcross, SegmentLoops
from jaxfuse.transforms.recompute.offload import Offload
from jaxfuse.transforms.recompute.unrolled import RecomputeUnrolled
from jaxfuse.transforms.tile_rows.regions import TileRegions


class UsersPass(Forced):
    """Taken unpriced. It is equal only to itself, since a pass needn't be hashable."""

    may_reorder = False  # That is up to the user.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, own: Pass) -> None:
        self.own = own

    @property
    def title(self) -> str:
        return type(self.own).__name__

    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        return self.own.run(jaxpr, context)


def as_finders(passes: Sequence[Pass]) -> Iterator[Finder]:
    """Passes that leave the choice to the planner leave their order to it too. Others keep their place."""
    rank = {type(each): place for place, each in enumerate(default_passes())}
    # A subclass with a `run` of its own is a pass of the user's.
    is_ours = lambda each: isinstance(each, BuiltIn) and type(each).run is BuiltIn.run
    finders: list[Any] = [each if is_ours(each) else UsersPass(each) for each in passes]
    for is_free, run in itertools.groupby(finders, lambda f: type(f) in rank and not f.is_forced):
        yield from sorted(run, key=lambda each: rank[type(each)] if is_free else 0)


def are_built_in(finders: Sequence[Finder]) -> bool:
    """Only then can a plan be cached: nothing tells when a user's code has changed."""
    return all(type(each) in (SafeWhere, *map(type, default_passes())) for each in finders)


def shrinker_for(search: Search, usual: Sequence[Finder], offload: bool) -> Shrinker:
    """A limit may use the rewrites that save memory, also those that the user's passes leave out."""
    finders, absent = list(usual), lambda kind: not any(type(each) is kind for each in usual)
    if absent(TileRows):  # Tiles come before all but skipping.
        skipping = itertools.takewhile(
            lambda f: isinstance(f, SelectToCond | FuseAttention | SimplifyProducts | SkipMasked),
            usual,
        )
        finders.insert(len([*skipping]), TileRows())
    finders += [kind() for kind in (ChainUpdates, ReleaseBuffers) if absent(kind)]
    finders += [CutMarginsFirst(), JoinShardMaps(), RecomputeAcross(), SegmentLoops()]
    finders += [TileRegions(), RecomputeUnrolled()]
    finders += [Offload()] * bool(offload and search.objective.target.host_bandwidth)
    settings = tuple(each if any(each is own for own in usual) else None for each in finders)
    return Shrinker(search, settings, finders)
