"""A step on new shapes starts from the plan that fitted it on the nearest ones."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from jax.extend.core import ClosedJaxpr

from jaxfuse.context import Context, estimate_in
from jaxfuse.cost import Estimate
from jaxfuse.ir import size, walk
from jaxfuse.planner.plan import Rewritten, flattened
from jaxfuse.planner.search import Search

# The largest value may shrink and grow by these factors. Beyond, a plan of its own is worth the search.
_SHRINKS, _GROWS = 2.5, 4.5
# A plan that would no longer fit is tried in so many times the tiles.
_FINER = 1, 2, 4, 8
# JAX leaves these out where they change nothing, as a slice of a table of positions at the full length.
_MAY_VANISH = frozenset({"broadcast_in_dim", "pad", "reshape", "slice", "squeeze"})
# A site may then have moved. A plan whose cost in time grows by this factor has found another.
_SLOWER = 1.25


@dataclasses.dataclass(frozen=True, eq=False)
class Precedent:
    """A plan that a search has fitted, with its compiled peak."""

    rewritten: Rewritten
    context: Context
    peak: int

    @functools.cached_property
    def plain(self) -> ClosedJaxpr:
        return flattened(self.rewritten.original)

    @functools.cached_property
    def outline(self) -> tuple[list[str], list[int]]:
        return _outline(self.plain)

    @functools.cached_property
    def estimate(self) -> Estimate:
        return estimate_in(self.context, self.rewritten.jaxpr, self.rewritten.plan.compiler_options)

    @functools.cached_property
    def slowdown(self) -> float:
        return self.estimate.seconds / (estimate_in(self.context, self.plain, {}).seconds or 1)


def from_nearest(precedents: Sequence[Precedent], search: Search, limit: float) -> Rewritten | None:
    """The plan that is expected to fit. It needs no search, and only the compiler can tell."""
    place = lambda context: (context.devices, context.in_shardings, context.donated)
    if not (alike := [each for each in precedents if place(each.context) == place(search.context)]):
        return None
    names, sizes = _outline(search.objective.original)
    growth = lambda each: max(sizes) / max(each.outline[1])
    near = (
        each
        for each in alike
        if each.outline[0] == names and 1 / _SHRINKS <= growth(each) <= _GROWS
    )
    if not (nearest := min(near, key=lambda each: abs(math.log(growth(each))), default=None)):
        return None
    error = (nearest.peak - nearest.estimate.held_bytes) / max(nearest.estimate.temporary_bytes, 1)
    before = math.inf
    for version in _resized(nearest, search, _Sizes(zip(nearest.outline[1], sizes))):
        own = search.estimate(version)
        if (peak := own.held_bytes + error * own.temporary_bytes) <= limit:
            plain = search.best(())
            if len(plain.jaxpr.eqns) == len(nearest.plain.eqns):
                return version
            allowed = _SLOWER * nearest.slowdown * search.estimate(plain).seconds
            return version if own.seconds <= allowed else None
        if peak >= before:
            break
        before = peak
    return None


def _outline(jaxpr: ClosedJaxpr) -> tuple[list[str], list[int]]:
    """What one program has alike on all shapes, and the sizes that differ."""
    eqns = [eqn for eqn, _ in walk(jaxpr) if eqn.primitive.name not in _MAY_VANISH]
    names = [f"{eqn.primitive.name} {len(eqn.outvars)}" for eqn in eqns]
    return names, [1, *(size(var) for eqn in eqns for var in eqn.outvars)]


class _Sizes:
    """What has become of the values that had so many elements."""

    def __init__(self, pairs: Iterable[tuple[int, int]]) -> None:
        self._new: dict[int, dict[int, None]] = defaultdict(dict)
        for old, new in pairs:
            self._new[old][new] = None

    def __call__(self, old: int) -> list[int]:
        """One that the step doesn't have is of a tile, or of a shard."""
        whole = min((each for each in self._new if each >= old and each % old == 0), default=0)
        return [new * old // whole for new in self._new[whole]] if whole else []


def _resized(precedent: Precedent, search: Search, sizes: _Sizes) -> Iterator[Rewritten]:
    old = precedent.rewritten
    for finer in _FINER:
        version, done = search.best(()), 0
        for turn in (each for each in old.turns if each.result):
            assert turn.result
            version, actions = version.opening(turn.name), turn.result[1].actions
            for action in (each.resized(sizes, finer) for each in actions[done:]):
                version = search.apply(version, action)
            done = len(actions)
        yield version
