"""`TileRows`: large intermediates exist one tile of rows at a time.

h:f32[4096,V] = dot_general x w             dw = scan over 8 tiles, from zeros:
g:f32[4096,V] = softmax h             ->        h:f32[512,V] = dot_general x[tile] w
dw = dot_general x.T g                          dw += dot_general x[tile].T (softmax h)
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Sequence

from jax.extend.core import ClosedJaxpr, Var

from jaxfuse.analysis import purity
from jaxfuse.analysis.dimensions import can_cut
from jaxfuse.arguments import check_count
from jaxfuse.context import Context, Finding, Pass, on_one_device
from jaxfuse.cost import Estimate
from jaxfuse.ir import LOOPS, Form, Graph, Scope, descend, nbytes
from jaxfuse.ir.scopes import rewrite_bodies
from jaxfuse.transforms.indexing import with_batching_axes
from jaxfuse.transforms.offering import Offering, Option, Terms
from jaxfuse.transforms.shards import shard_by_shard
from jaxfuse.transforms.splicing import Edit, as_function, with_derivative_of
from jaxfuse.transforms.tile_loop import tile_loop
from jaxfuse.transforms.tile_rows.margins import with_margins_cut_first
from jaxfuse.transforms.tile_rows.mixing import mixers
from jaxfuse.transforms.tile_rows.planning import MOST_TILES, Plan, plan
from jaxfuse.transforms.tile_rows.products import with_small_left_factors
from jaxfuse.transforms.tile_rows.regions import TileRegions
from jaxfuse.transforms.tile_rows.sharding import StatedShardings, has_idle_axis
from jaxfuse.transforms.tile_rows.twins import with_twins_merged
from jaxfuse.transforms.tiles import derivatives_differ, inputs_of

# A program with several separate stretches has at most this many tiled.
_MOST_STRETCHES = 4
# And so many sizes of value are tried as regions.
_MOST_REGIONS = 3
# Each try costs a walk and an estimate, so the temporaries must take this part of the step's time.
_WORTH_REGIONS = 0.05
_FORCE = "TileRows(tiles=N) tiles anyway"


@dataclasses.dataclass(frozen=True)
class TileRows(Offering):
    """Runs a stretch whose large intermediates are independent row by row, a tile at a time.

    Forward and backward work of a tile run together in one `scan`, so nothing is recomputed. Where
    something between them mixes the rows, by default each gets its own loop if that is faster.
    Sums over the rows, weight gradients among them, accumulate in at least float32.

    Args:
        tiles: How many tiles, on each device. `None` tiles where that is estimated to cost no
            time, which is on a CPU.
    """

    tiles: int | None = None

    def __post_init__(self) -> None:
        if self.tiles is not None:
            check_count("tiles", self.tiles)

    @property
    def is_forced(self) -> bool:
        return self.tiles is not None

    def variants(self) -> Sequence[Pass]:
        counts = (2**power for power in range(1, MOST_TILES.bit_length()))
        return [TileRows(count) for count in counts if count > (self.tiles or 0)]

    def options(self, jaxpr: ClosedJaxpr, context: Context, terms: Terms) -> Iterator[Option]:
        if self.tiles == 1:
            context.declined("one tile is the whole")
        elif self.tiles is None and not _pays_for_memory(jaxpr, terms):
            hint = "pass memory_limit= to fuse, or tiles= to TileRows"
            context.declined("tiling would save memory, but may cost time here", hint=hint)
        else:
            yield Option(functools.partial(self._rewrite, terms), "tiling", _FORCE, "memory")

    def _rewrite(self, terms: Terms, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        ready = jaxpr
        for prepare in with_twins_merged, with_margins_cut_first, with_batching_axes:
            ready = descend(ready, prepare)
        if (compiler := terms.target.compiler).transposes_left_factor:
            ready = descend(
                ready, functools.partial(with_small_left_factors, compiler.lopsided_factors)
            )
        own = dataclasses.replace(context, findings=[])
        tiled = _Tiler(self.tiles, terms, own).tile(ready, Scope())
        versions = [(jaxpr if tiled is ready else tiled, own.findings)]
        if self.tiles is None and _pays_for_memory(versions[0][0], terms, _WORTH_REGIONS):
            starts = [*versions, *[(jaxpr, [])] * (tiled is not ready)]
            versions += filter(None, (_with_regions(*each, terms, context) for each in starts))
        scores = [_score(version, terms) for version, _ in versions] if versions[1:] else [0]
        best, findings = terms.pick(versions, scores)
        context.findings += findings
        return best


def _with_regions(
    jaxpr: ClosedJaxpr, findings: list[Finding], terms: Terms, context: Context
) -> tuple[ClosedJaxpr, list[Finding]] | None:
    """Has what is largest at the peak made in tiles that fit the cache, as long as that saves time."""
    found, tried = None, set[int]()
    findings = [each for each in findings if each.kind == "applied"]
    while len(tried) < _MOST_REGIONS and _pays_for_memory(jaxpr, terms, _WORTH_REGIONS):
        before = terms.estimate(jaxpr)
        sizes = before.timeline.heaviest_sizes(terms.target.cache_bytes)
        if (elements := next((each for each in sizes if each not in tried), None)) is None:
            break
        tried.add(elements)
        own = dataclasses.replace(context, findings=[])
        tiled = TileRegions((elements,)).run(jaxpr, own)
        if tiled is not jaxpr and terms.estimate(tiled).seconds < before.seconds:
            jaxpr, findings = found = tiled, findings + own.findings
    return found


def _score(jaxpr: ClosedJaxpr, terms: Terms) -> float:
    price = terms.estimate(jaxpr)
    return terms.score(price.seconds, price.held_bytes, price.temporary_bytes)


def _pays_for_memory(jaxpr: ClosedJaxpr, terms: Terms, share: float = 0) -> bool:
    """Whether the temporaries take over `share` of the time. If they take none, tiles only add work."""
    target = terms.target
    if target.resident_bytes == math.inf:
        return False
    price = terms.estimate(jaxpr)
    return target.seconds_to_hold(price.timeline.gross_peak) > share * price.seconds


@dataclasses.dataclass(frozen=True)
class _Tiler:
    tiles: int | None
    terms: Terms
    context: Context
    is_whole_step: bool = True

    def tile(self, jaxpr: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
        """Tiles what lowers this jaxpr's peak. Failing that, looks inside its loops and calls."""
        context, untiled = self.context, Graph(jaxpr).producer.keys()
        best = self._plan(jaxpr, scope, untiled)
        if isinstance(best, str) or not best.pays:
            inside = dataclasses.replace(context, findings=[])
            inner = rewrite_bodies(jaxpr, scope, dataclasses.replace(self, context=inside).tile)
            if inner is not jaxpr:
                context.findings += inside.findings
                return inner
            if isinstance(best, str):
                context.declined(best)
                return jaxpr
            enclosed = scope.within(*LOOPS, Form.COND, Form.CHECKPOINT)
            if not best.is_possible or self.tiles is None or enclosed:
                if not _report_mixers(best, context):
                    reason = "no stretch of independent rows would lower the peak enough"
                    context.declined(reason, hint=None if self.tiles else _FORCE)
                return jaxpr
        for _ in range(_MOST_STRETCHES):
            jaxpr = self._rewrite(best)
            at_peak = self._estimate(jaxpr, scope).timeline.peak_kernel
            if not at_peak or not any(v in untiled for v in jaxpr.eqns[at_peak.root.owner].outvars):
                break  # The peak is in what was just tiled.
            best = self._plan(jaxpr, scope, untiled)
            if isinstance(best, str) or not best.pays:
                break
        return jaxpr

    def _estimate(self, jaxpr: ClosedJaxpr, scope: Scope) -> Estimate:
        return self.terms.estimate(jaxpr, outermost=self.is_whole_step and not scope.parents)

    def _plan(self, jaxpr: ClosedJaxpr, scope: Scope, untiled: Collection[Var]) -> Plan | str:
        context, graph, shardings = self.context, Graph(jaxpr), None
        if context.nested and has_idle_axis(jaxpr):
            return (
                "a vmap around the step may take an idle mesh axis, and JAX can't batch a loop so"
            )
        if not on_one_device(context, scope):
            if scope.parents or context.devices is None:
                return "the shardings of the rows can't be seen here"
            shardings = StatedShardings(graph, context)
        whole = self._estimate(jaxpr, scope)
        if self.tiles is None and not self.terms.target.seconds_to_hold(whole.timeline.gross_peak):
            return "what is left is too small to gain time from tiles"
        return plan(graph, whole, self.tiles, self.terms, shardings, untiled, context.nested)

    def _rewrite(self, chosen: Plan) -> ClosedJaxpr:
        stretch, context = chosen.candidate.stretch, self.context
        if chosen.split:
            local = dataclasses.replace(context, in_shardings=())
            in_shard = _Tiler(chosen.tiles, self.terms.forced, local, is_whole_step=False)
            fun = shard_by_shard(stretch, chosen.split, lambda shard: in_shard.tile(shard, Scope()))
            context.applied(f"each of {chosen.split.shards} shards tiles its own rows")
        else:
            fun = tile_loop(stretch, chosen.tiles)
            largest = max((v for v, part in stretch.parts.items() if type(part) is int), key=nbytes)
            context.applied(
                f"{len(stretch.rules)} equations take their {stretch.rows} rows in "
                f"{min(chosen.tiles, stretch.rows)} tiles; the largest value was "
                f"{largest.aval.str_short(short_dtypes=True)}",
                stretch.graph.eqns[stretch.graph.producer[largest]],
            )
        _report_mixers(chosen, context)
        edit = Edit(stretch.graph)
        group, inputs = stretch.rules.keys(), inputs_of(stretch)
        if derivatives_differ(stretch):
            fun = with_derivative_of(
                as_function(stretch.graph, group, inputs, stretch.outputs), fun
            )
        edit.replace(group, fun, inputs, stretch.outputs)
        return edit.finish()


def _report_mixers(chosen: Plan, context: Context) -> bool:
    found = mixers(chosen.candidate.stretch.graph, chosen.candidate.spread)
    for eqn in found:
        if not can_cut(eqn):
            reason = "an unreduced or reduced value, or a change of axis types, ends a stretch"
            context.declined(reason, eqn)
            continue
        if cause := purity.why_opaque(eqn):
            context.declined(f"{cause}, which ends a stretch", eqn)
            continue
        hint = "only work that treats each row on its own can share a tile"
        context.declined(f"{eqn.primitive.name} mixes the rows, which ends a stretch", eqn, hint)
    return bool(found)
