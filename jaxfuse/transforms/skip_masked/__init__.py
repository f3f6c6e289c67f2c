"""`SkipMasked`: work runs only on the rows that a mask keeps.

h:f32[N,V] = dot_general x w            order = argsort (not keep)
l:f32[N] = cross_entropy h        ->    loss, dw = while kept rows are left:
loss = reduce_sum (select keep 0 l)         h:f32[K,V] = dot_general x[order[tile]] w
dw = dot_general x.T dh                     loss += ...;  dw += ...
"""

import dataclasses
import functools
import graphlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse.analysis.masked import MaskedWork
from jaxfuse.analysis.masks import Mask, masks_at
from jaxfuse.analysis.sensitivity import Surroundings, is_backward
from jaxfuse.analysis.shardings import Shardings
from jaxfuse.analysis.ties import Ties
from jaxfuse.analysis.zeros import Constants, find_constants
from jaxfuse.context import Context, on_one_device, shardings_in
from jaxfuse.cost.work import flops, total_flops
from jaxfuse.ir import Graph, Scope, Site, descend, size
from jaxfuse.transforms.actions import Action
from jaxfuse.transforms.preparing import prepared
from jaxfuse.transforms.shards import Split, runs_in_shard
from jaxfuse.transforms.skip_masked.loops import KeptLoop, loops_of
from jaxfuse.transforms.skip_masked.running import OnKeptRows
from jaxfuse.transforms.splicing import Edit

FORCE = 'SkipMasked("always") skips them anyway'
SCOPE = "kept_rows"


class Skip(NamedTuple):
    """The work of one of the masks that the equation at `site` may apply."""

    site: Site
    mask: int
    tiles: int
    recomputes: bool


class _Claim(NamedTuple):
    work: MaskedWork
    loops: Sequence[KeptLoop]


@dataclasses.dataclass(frozen=True)
class SkipRows(Action):
    """With `by_capacity`, a branch takes the place of each loop of unknown length."""

    skips: tuple[Skip, ...]
    by_capacity: bool = False

    name, hint, aim = "skipping masked rows", FORCE, "skipping"

    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        ready = prepared(jaxpr, context)
        shardings, whole = (
            functools.cache(lambda: shardings_in(context, ready)),
            total_flops(ready) or 1,
        )

        def skip_in(body: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
            if not (skips := [Skip(*each) for each in self.skips if each[0][:-1] == scope.path]):
                return body
            place = Place(body, scope, shardings, context)
            edit, taken = Edit(place.graph), list[_Claim]()
            for skip in skips:
                site = body.eqns[skip.site[-1]]
                masks = masks_at(place.graph, skip.site[-1])
                work = place.work_of(next(itertools.islice(masks, skip.mask, None)))
                loops = loops_of(work, place.ties, skip.recomputes)
                claim = _Claim(work, loops)
                if reason := place.obstacle(work, loops) or _clash([*taken, claim]):
                    context.declined(reason, site)
                    continue
                taken.append(claim)
                split = place.split(work, loops)
                for each in loops:
                    sums = place.sum_axes(each, split) if split else {}
                    _splice(edit, OnKeptRows(work, each, skip.tiles, self.by_capacity, split, sums))
                share = sum(flops(body.eqns[index]) for index in work.core) * scope.trips / whole
                context.applied(self._message(work, loops, skip.tiles, split, share), site)
            return edit.finish()

        return jaxpr if context.nested or (new := descend(ready, skip_in)) is ready else new

    def _message(
        self, work: MaskedWork, loops: list[KeptLoop], tiles: int, split: Split | None, share: float
    ) -> str:
        rows = loops[0].loop.rows // (split.shards if split else 1)
        groups = work.masks[0].rows.groups
        where = f" in each of {groups} groups" * bool(groups) + " on each device" * bool(split)
        how = ", up to one of a few capacities" * self.by_capacity
        return (
            f"{share:.0%} of the step's FLOPs depend on a mask. Of {rows:,} rows{where}, only those "
            f"that it keeps are computed, in tiles of {max(rows // tiles, 1):,}{how}"
        )


class Place:
    """One body, and what can be skipped in it."""

    def __init__(
        self, jaxpr: ClosedJaxpr, scope: Scope, shardings: Callable[[], Shardings], context: Context
    ) -> None:
        self.graph, self.scope = Graph(jaxpr), scope
        self._shardings, self._context = shardings, context
        self._in_backward = functools.reduce(lambda b, e: is_backward(e, b), scope.parents, False)
        exposed = [True] * len(self.graph.outvars) if scope.parents else ()
        self.ties = Ties(self.graph, Surroundings(exposed, self._in_backward))

    @functools.cached_property
    def constants(self) -> Constants:
        return find_constants(self.graph.jaxpr, {})

    def work_of(self, mask: Mask) -> MaskedWork:
        return MaskedWork.of(self.graph, mask, self.constants, self._in_backward)

    def obstacle(self, work: MaskedWork, loops: Sequence[KeptLoop]) -> str | None:
        if not loops:
            return "a value holds the masked rows in two ways"
        rows = [var for each in loops for var, axis in each.loop.inputs if axis is not None]
        values = [*rows, *(var for each in loops for var in each.loop.outputs)]
        if on_one_device(self._context, self.scope):
            varying = frozenset().union(*(_jax.varying_axes(m.var.aval) for m in work.masks))
            if not all(varying <= _jax.varying_axes(var.aval) for var in values):
                return "the devices have masks of their own for rows that they share"
            is_typed = any(any(var.aval.sharding.spec) for var in values)
            return "the rows' types name a mesh of one device" if is_typed else None
        if (
            self.scope.shard_maps
            or not self._shardings().mesh
            or not self._shardings().has_one_mesh
        ):
            return "the shardings of the rows can't be seen here"
        if not all(runs_in_shard(each.loop) for each in loops):
            return "the work holds a while loop, shard_map or placement for the whole mesh"
        return None if self.split(work, loops) else "the masked rows don't divide among the devices"

    def split(self, work: MaskedWork, loops: Sequence[KeptLoop]) -> Split | None:
        """The mesh axes that split the rows come first. Those that split anything else split them too."""
        if on_one_device(self._context, self.scope) or (mesh := self._shardings().mesh) is None:
            return None
        graph, shardings = self.graph, self._shardings()
        parts = ((graph.eqns[index], work.rules[index].parts) for index in work.heavy)
        pairs = [pair for eqn, own in parts for pair in zip((*eqn.invars, *eqn.outvars), own)]
        largest, rows = max((p for p in pairs if p[1].all_in(p[0])), key=lambda p: size(p[0]))
        own = shardings.along(largest, rows.held[bool(rows.groups)])
        others = (axis for atom, _ in pairs for axes in shardings[atom] for axis in axes)
        split = Split(mesh, tuple(dict.fromkeys([*own, *others])))
        split = split.casting_first((each.loop for each in loops), shardings)
        return None if loops[0].loop.rows % split.shards else split

    def sum_axes(self, kept: KeptLoop, split: Split) -> dict[Var, int]:
        specs = ((var, self._shardings()[var]) for var in kept.loop.outputs)
        return {
            var: spec.index(split.axes) for var, spec in specs if split.axes and split.axes in spec
        }


def _splice(edit: Edit, fun: OnKeptRows) -> None:
    graph, loop = edit.graph, fun.kept.loop
    last: JaxprEqn = graph.eqns[max(makers := graph.producers(loop.outputs))]

    def marked(*args: Any) -> list[Any]:
        with _jax.marked_like(last), jax.named_scope(SCOPE):
            return fun(*args)

    inputs = [*(mask.var for mask in fun.work.masks), *loop.arguments]
    edit.replace({*makers}, marked, inputs, list(loop.outputs))


def _clash(claims: Sequence[_Claim]) -> str | None:
    """Two masks may claim the same work, or each have a loop that would wait for the other's."""
    if len(claims) == 1:
        return None
    if any(itertools.starmap(_reaches_into, itertools.permutations(claims, 2))):
        return "its work overlaps with that of another mask"
    graph, made, awaited = claims[0].work.graph, [], []
    for work, loops in claims:
        masks = graph.producers(mask.var for mask in work.masks)
        made += [set(graph.producers(each.loop.outputs)) for each in loops]
        awaited += [graph.ancestors([*masks, *each.loop.rules]) for each in loops]
    waits = {
        i: [j for j in range(len(made)) if j != i and made[j] & awaited[i]]
        for i in range(len(made))
    }
    try:
        graphlib.TopologicalSorter(waits).prepare()
    except graphlib.CycleError:
        return "its work is interleaved with that of another mask"
    return None


def _reaches_into(own: _Claim, other: _Claim) -> bool:
    """Whether it needs what only the other's loops may make. Elsewhere, skipped rows would feed that."""
    handed_on = {var for each in other.loops for var in each.loop.outputs}
    masks = own.work.graph.producers(m.var for m in own.work.masks if m.var not in handed_on)
    needed = itertools.chain(masks, *(each.loop.rules for each in own.loops))
    return not other.work.core.isdisjoint(needed)
