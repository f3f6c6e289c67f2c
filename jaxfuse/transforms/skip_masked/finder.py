"""Which masks to skip by, and in how many tiles."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse.analysis.masked import MaskedWork
from jaxfuse.context import Context, shardings_in
from jaxfuse.cost import Estimate
from jaxfuse.cost.skipping import SkipCost
from jaxfuse.cost.tiling import dividing_count
from jaxfuse.cost.timeline import Timeline
from jaxfuse.cost.work import weighted_flops
from jaxfuse.ir import Scope, control, walk
from jaxfuse.ir.scopes import rewrite_bodies
from jaxfuse.objective import Objective
from jaxfuse.transforms.actions import Action, Finder, power_of_two
from jaxfuse.transforms.preparing import prepared
from jaxfuse.transforms.skip_masked import FORCE, SCOPE, Place, Skip, SkipRows
from jaxfuse.transforms.skip_masked.blocks import SkipBlocks
from jaxfuse.transforms.skip_masked.candidates import Candidates
from jaxfuse.transforms.skip_masked.loops import loops_of
from jaxfuse.transforms.skip_masked.weights import ShareWeights

_COUNTS = [2**power for power in range(1, 10)]
# Groups leave more tiles half empty, so they must skip so many times the work.
_FOR_GROUPS = 1.25
# Up to this share, the kept rows are computed again rather than stored among all the others.
_FEW_KEPT = 0.5
# What is known to keep more, as dropout does, is no mask.
_MOST_KEPT = 0.75
# While a limit looks for a plan, a tile takes these parts of the aim. It may be doubled so often later.
_TILES, _DOUBLINGS = (1 / 2, 1 / 8), 3


class _Found(NamedTuple):
    place: Place
    position: int
    number: int
    work: MaskedWork
    kept: float | None

    @property
    def site(self) -> JaxprEqn:
        return self.place.graph.eqns[self.position]


@dataclasses.dataclass(frozen=True)
class SkipFinder(Finder):
    """With a limit's `tile_bytes`, nothing wide is stored from one loop to the next either."""

    forced: bool
    tile_bytes: float = math.inf
    done: tuple[type[Action], ...] = ()

    resort = 0

    @property
    def title(self) -> str:
        return "SkipMasked"

    @property
    def is_forced(self) -> bool:
        return self.forced

    def after(self, action: Action, before: ClosedJaxpr) -> Finder | None:
        return (
            None
            if isinstance(action, SkipRows)
            else dataclasses.replace(self, done=(*self.done, type(action)))
        )

    def beside(self, later: Finder) -> Sequence[Finder]:
        """A loop over kept rows would end forced tiles, so it goes inside them."""
        if self.forced or self.done or not later.is_forced or later.resort is not None:
            return self, later
        but = lambda *done: dataclasses.replace(self, done=done)
        return but(SkipRows), later, but(ShareWeights, SkipBlocks)

    def stronger(self, jaxpr: ClosedJaxpr, estimate: Estimate, aim: float) -> Iterable[Finder]:
        tiles = (
            (power_of_two(share * aim) for share in _TILES)
            if _is_skipping_at_peak(estimate)
            else ()
        )
        return [SkipFinder(self.forced, tile) for tile in tiles if tile < self.tile_bytes]

    def milder(self) -> Sequence[Sequence[Finder]]:
        return [[SkipFinder(self.forced, self.tile_bytes * 2**n) for n in range(_DOUBLINGS, 0, -1)]]

    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterable[Action]:
        if not any(eqn.primitive.name in _SITES for eqn, _ in walk(jaxpr)):
            return []
        blocks = SkipBlocks(self.forced, min(self.tile_bytes, objective.target.block_bytes))
        first: list[Action] = [
            each for each in (ShareWeights(), blocks) if type(each) not in self.done
        ]
        if self.forced:  # All that it lists is taken, and rows are found in what these leave.
            quiet = dataclasses.replace(context, findings=[])
            if acting := next(
                (each for each in first if each.apply(jaxpr, quiet) is not jaxpr), None
            ):
                return [acting]
            context.findings += quiet.findings
        rows = [] if SkipRows in self.done else self._rows(jaxpr, context, objective)
        return rows if self.forced else [*first, *rows]

    def _rows(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> list[Action]:
        ready, found = prepared(jaxpr, context), list[_Found]()
        shardings = functools.cache(lambda: shardings_in(context, ready))

        place = functools.partial(Place, shardings=shardings, context=context)
        best = lambda here, own: found.extend(_best_masks(here, own, context, objective))
        _visit(place, best, ready.jaxpr.invars, ready, Scope())
        if found and context.nested:
            reason = (
                "masked rows are computed: a transformation around the step may differentiate it"
            )
            context.declined(reason, found[0].site, "put fuse around the outermost function")
            return []
        if not (skips := tuple(self._skips(found, jaxpr, context, objective))):
            return []
        forms = [True, False] if objective.target.compiler.steers_from_host else [False]
        return [SkipRows(skips, each) for each in forms[: 1 if self.forced else None]]

    def _skips(
        self, found: Sequence[_Found], jaxpr: ClosedJaxpr, context: Context, objective: Objective
    ) -> Iterator[Skip]:
        is_limited = self.tile_bytes < math.inf
        ways = [
            (each, own) for each in found if (own := _ways(each, is_limited, context, objective))
        ]
        step = objective.estimate(jaxpr).seconds if ways else 0
        unbounded = sum(
            min(cost.plain_seconds for cost in own.values()) * each.place.scope.trips
            for each, own in ways
            if each.kept is None and not is_limited
        )
        for each, own in ways:
            terms = each.kept, unbounded / (step or 1), step / (each.place.scope.trips or 1)
            verdicts = {
                recomputes: objective.on_skipping(cost, self._counts(cost), *terms)
                for recomputes, cost in own.items()
            }
            recomputes, best = min(verdicts.items(), key=lambda pair: pair[1].rank)
            if best.objection and not self.forced:
                context.declined(f"{SkipRows.name} {best.objection} (estimated)", each.site, FORCE)
            else:
                yield Skip(
                    each.place.scope.site(each.position), each.number, best.tiles, recomputes
                )

    def _counts(self, cost: SkipCost) -> list[int]:
        counts = sorted({dividing_count(cost.rows, n) for n in _COUNTS})
        return [n for n in counts if cost.tile_bytes(n) <= self.tile_bytes] or counts[-1:]


def _ways(
    found: _Found, is_limited: bool, context: Context, objective: Objective
) -> dict[bool, SkipCost]:
    """With and without recomputing, where that makes a difference."""
    place, work, ways = found.place, found.work, dict[bool, SkipCost]()
    is_cheap = found.kept is not None and found.kept <= _FEW_KEPT
    for recomputes in (True,) if is_limited or is_cheap else (True, False):
        loops = loops_of(work, place.ties, recomputes)
        if reason := place.obstacle(work, loops):
            context.declined(f"masked rows are computed: {reason}", found.site)
            return {}
        groups, split = work.masks[0].rows.groups or 1, place.split(work, loops)
        shards = split.shards if split else 1
        ways[recomputes] = SkipCost([each.loop for each in loops], objective.target, groups, shards)
        if len(loops) == 1:
            break
    return ways


_SITES = frozenset({"select_n", "mul", "dot_general", "gather"})


def _visit(
    place: Callable[..., Place],
    look: Callable[[Place, Candidates], None],
    given: Collection[Var],
    body: ClosedJaxpr,
    scope: Scope,
) -> ClosedJaxpr:
    """Each body, with those of its inputs that are `given` to the step."""
    if scope.parents and (view := control(scope.parents[-1])).test is not body:
        pairs = enumerate(zip(view.inputs(view.eqn.invars), body.jaxpr.invars))
        own = (pair for at, pair in pairs if at not in view.threaded)
        given = [var for outer, var in own if isinstance(outer, Var) and outer in given]
    here = place(body, scope)
    look(here, candidates := Candidates(here.graph, [*given, *body.jaxpr.constvars]))
    return rewrite_bodies(body, scope, functools.partial(_visit, place, look, candidates.given))


def _best_masks(
    place: Place, candidates: Candidates, context: Context, objective: Objective
) -> list[_Found]:
    """Those with the most work, of which no two claim the same."""
    graph, found, obstacles = place.graph, [], dict[Var, tuple[int, int | None]]()
    for index, number, mask in candidates:
        if ((kept := candidates.most_kept(mask, place.constants)) or 0) > _MOST_KEPT:
            continue
        work = place.work_of(mask)
        is_plain = not (_jax.is_backward(graph.eqns[index]) or mask.picker or mask.rows.groups)
        for reader in itertools.islice(work.obstacles(), int(is_plain)):
            obstacles.setdefault(mask.var, (index, reader))
        if work.heavy and (work.unread_work or not candidates.is_weights(mask)):
            found.append(_Found(place, index, number, work, kept))

    def worth(each: _Found) -> float:
        own = sum(weighted_flops(graph.eqns[i], objective.target) for i in each.work.core)
        return own / (_FOR_GROUPS if each.work.masks[0].rows.groups else 1)

    chosen, claimed = [], set[int]()
    for each in sorted(found, key=worth, reverse=True):
        if claimed.isdisjoint(each.work.core):
            chosen.append(each)
            claimed |= each.work.core
    for var, (index, reader) in obstacles.items():
        others = (
            each.work for each in chosen if each.work.masks[0].var is var or index in each.work.core
        )
        if all([*each.obstacles()] for each in others):
            eqn = None if reader is None else graph.eqns[reader]
            context.declined(
                f"masked rows are computed: {_why_read(eqn)}", eqn or graph.eqns[index]
            )
    return chosen


def _why_read(reader: JaxprEqn | None) -> str:
    if reader is None:
        return "they are returned"
    purpose = " for a gradient, such as that of the mask itself" * _jax.is_backward(reader)
    return f"{reader.primitive.name} reads them too{purpose}"


def _is_skipping_at_peak(estimate: Estimate) -> bool:
    """Or holds what a loop of ours has stored."""
    timeline: Timeline | None = estimate.timeline
    kernels = []
    while timeline and timeline.peak_kernel:
        kernels += [timeline.peak_kernel.root, *(b.value.producer for b in timeline.at_peak()[:1])]
        timeline = timeline.inner.get(timeline.peak_kernel)
    return any(each and each.eqn and _jax.is_in_scope(each.eqn, SCOPE) for each in kernels)
