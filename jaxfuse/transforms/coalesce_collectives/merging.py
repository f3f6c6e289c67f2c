"""Loops whose sums the compiler partitions. Each device keeps its own total, in a row of the carry.

total:f32[D,H] = scan over microbatches:           totals:f32[n@data,D,H] = scan over microbatches:
    total += dot_general x[B@data,D].T g      ->       totals += dot_general x[n@data,B/n,D].T g
                                                   total = reduce_sum totals
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxfuse import _jax
from jaxfuse._jax import Atom, AxisName
from jaxfuse._jax.casts import cast_like, zeros
from jaxfuse.analysis.numbers import at_least_float32, wider
from jaxfuse.analysis.shardings import Shardings
from jaxfuse.analysis.tile_loops import TileLoop
from jaxfuse.analysis.zeros import is_zero
from jaxfuse.arguments import format_bytes
from jaxfuse.context import Context, target_of
from jaxfuse.ir import LOOPS, Form, Graph, Scope, control, form_of, is_array, variables
from jaxfuse.ir.axis_rules import AxisRule
from jaxfuse.ir.loops import Loop
from jaxfuse.transforms.coalesce_collectives.compensation import (
    coarse_and_fine,
    compensated_add,
    is_short,
    joined,
    needs_compensation,
)
from jaxfuse.transforms.coalesce_collectives.digits import HINTS, LARGE_START, Starts
from jaxfuse.transforms.coalesce_collectives.routes import Route, find_routes
from jaxfuse.transforms.coalesce_collectives.shares import Shares, Step
from jaxfuse.transforms.shards import Split, shard_by_shard
from jaxfuse.transforms.splicing import Edit
from jaxfuse.transforms.sums import cast, with_wide_shares
from jaxfuse.transforms.tiles import restated

# XLA partitions these along a batch dimension, which leaves them open to tiling.
_BATCHED = frozenset({"dot_general", "reduce_sum"})
_STAYS = "a sum over devices stays in its loop"
_NO_PLAIN_SUM = "it is not only added into the carry, or is scaled by what may be infinite"


def merge_sums(
    shardings: Shardings, starts: Starts, context: Context, jaxpr: ClosedJaxpr, scope: Scope
) -> ClosedJaxpr:
    loops = [
        i
        for i, eqn in enumerate(jaxpr.eqns)
        if form_of(eqn) in LOOPS and control(eqn).trips not in (0, 1) and not control(eqn).is_ragged
    ]
    if not loops or scope.within(Form.SHARD_MAP) or shardings.mesh is None:
        return jaxpr
    # Under `auto_axes` a loop's values see other types than the arguments' mesh has.
    arrays = (var for index in loops for var in jaxpr.eqns[index].outvars if is_array(var))
    types = {kind for var in arrays for kind in var.aval.sharding.mesh.axis_types}
    if not shardings.has_one_mesh or len(types.union(shardings.mesh.axis_types)) > 1:
        reason = "sums stay in their loops: the step has two meshes, or axes of two types"
        context.declined(reason, jaxpr.eqns[loops[0]])
        return jaxpr
    shardings.extend(jaxpr)  # Its inner loops may be new.
    edit, least_bytes = Edit(Graph(jaxpr)), target_of(context).compiler.least_float_bytes
    for index in loops:
        loop = Loop(jaxpr.eqns[index])
        inputs = (shardings[var] for var in loop.body.invars)
        plans = [
            _plan(loop, shardings, axes, functools.partial(starts.is_harmless, edit.graph))
            for axes in dict.fromkeys(a for s in inputs for a in s if a)
        ]
        if not (best := max(plans, key=lambda plan: plan.unsent_bytes, default=None)):
            continue
        if best.positions:
            split = Split.beside_others(shardings.mesh, best.shares.axes)
            _rewrite(edit, index, loop, best, split, least_bytes, scope)
            sent = format_bytes(best.unsent_bytes)
            context.applied(
                f"each device adds up its own {sent} of sums, which are reduced once", loop.eqn
            )
        for reason, eqn in best.left:
            context.declined(f"{_STAYS}: {reason}", eqn, HINTS.get(reason))
    return edit.finish()


@dataclasses.dataclass(frozen=True)
class _Merge:
    """The `positions` of the carry that hold shares, and the large sums that are `left` in the loop."""

    shares: Shares
    positions: Sequence[int]
    unsent_bytes: int
    left: Sequence[tuple[str, JaxprEqn]]


def _plan(
    loop: Loop,
    shardings: Shardings,
    axes: tuple[AxisName, ...],
    is_harmless: Callable[[Atom], bool],
) -> _Merge:
    shares = Shares(loop.body, shardings, axes, loop.carry, _jax.is_backward(loop.eqn))
    positions, unsent, merged, started = [], 0, set[Var](), set[Var]()
    for at, var in enumerate(loop.carry):
        behind = shares.behind([loop.body.outvars[at]])
        own = behind.intersection(loop.carry) == {var} and not loop.is_tested(at)
        if not own or not (count := shares.unsent_bytes(behind)):
            continue
        if is_harmless(loop.init[at]):
            positions.append(at)
            unsent += count
            merged |= behind
        else:
            started |= behind
    shapes = {getattr(var.aval, "shape", ()) for var in loop.carry} - {()}
    left = []
    for index, step in shares.steps.items():
        eqn = loop.body.eqns[index]
        if not (step.rule or step.inner):
            continue
        sums = [
            var for var in eqn.outvars if var not in merged and (step.rule or shares.holds(var))
        ]
        if started.intersection(sums):
            left.append((LARGE_START, eqn))
        elif any(var.aval.shape in shapes for var in sums):
            left.append((shares.why_added_up(index) or _NO_PLAIN_SUM, eqn))
    return _Merge(shares, positions, unsent, left)


def _rewrite(
    edit: Edit, index: int, loop: Loop, plan: _Merge, split: Split, least_bytes: int, scope: Scope
) -> None:
    runner, positions = _Runner(split), set(plan.positions)
    given = {loop.carry[at] for at in positions}
    from_zero = {at for at in positions if is_zero(edit.graph, loop.init[at])}
    routes = find_routes(loop)
    growing = (at for at in positions if routes.get(loop.carry[at]) == Route(at))
    continued = positions - from_zero if scope.within(*LOOPS) else set()
    compensated = {at for at in growing if needs_compensation(loop, at, at in continued)}

    def total(at: int, shares: Any) -> Any:
        """Terms that were all rounded to travel in a narrow type travel in it still, if they are few."""
        if at in compensated:
            whole = joined(_total(coarse_and_fine(shares))).astype(loop.carry[at].aval.dtype)
            return restated(loop.body, loop.body.outvars[at], whole)
        types = set(plan.shares.term_types(plan.shares.behind([loop.body.outvars[at]])))
        wire = (
            types.pop() if len(types) == 1 and at in from_zero and is_short(loop) else shares.dtype
        )
        is_real = all(jnp.issubdtype(each, jnp.floating) for each in (wire, shares.dtype))
        if not is_real or not least_bytes <= wire.itemsize < shares.dtype.itemsize:
            wire = shares.dtype
        whole = _total(shares.astype(wire)).astype(loop.carry[at].aval.dtype)
        return restated(loop.body, loop.body.outvars[at], whole)

    def merged(*operands: Any) -> list[Any]:
        consts, init, xs = loop.split_inputs(loop.view.inputs(operands))
        start = [
            runner.spread(x, at in from_zero) if at in positions else x for at, x in enumerate(init)
        ]

        nothing = {at: jnp.zeros_like(start[at]) for at in sorted(compensated)}

        def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            # From nothing, the body gives this trip's term alone.
            so_far = [nothing.get(at, x) for at, x in enumerate(carry)]
            results = runner.run(plan.shares, [*consts, *so_far, *row], given, positions)
            for at in positions:
                results[at] = cast_like(results[at].astype(start[at].dtype), jax.typeof(start[at]))
            for at in sorted(compensated):
                results[at] = compensated_add(carry[at], results[at])
            return loop.split_results(results)

        def goes_on(carry: list[Any]) -> Any:
            whole = [init[at] if at in positions else x for at, x in enumerate(carry)]
            return loop.view.goes_on(operands[: loop.view.steering], whole)

        first = [(x, nothing[at]) if at in compensated else x for at, x in enumerate(start)]
        final, ys = loop.run(step, first, xs, goes_on)
        with _jax.context_of(loop.eqn):
            return [*(total(at, x) if at in positions else x for at, x in enumerate(final)), *ys]

    edit.replace([index], merged, loop.eqn.invars, loop.eqn.outvars)


def _total(shares: Any) -> Any:
    return lax.reduce_sum(shares, (0,))


@dataclasses.dataclass(frozen=True)
class _Runner:
    """Evaluates a body, with a leading axis on each value that it holds as shares."""

    split: Split

    def run(
        self, shares: Shares, args: Sequence[Any], given: Collection[Var], wanted: Collection[int]
    ) -> list[Any]:
        graph, jaxpr = shares.graph, shares.graph.jaxpr
        values = dict(zip((*jaxpr.jaxpr.constvars, *graph.invars), (*jaxpr.consts, *args)))
        needed, split = shares.behind(graph.outvars[at] for at in wanted), set(given)

        def read(atom: Atom, as_shares: bool = False) -> Any:
            value = atom.val if isinstance(atom, Literal) else values[atom]
            if isinstance(atom, Var) and atom in split:
                if as_shares:
                    return value
                return cast_like(_total(value).astype(atom.aval.dtype), atom.aval)
            if not as_shares:
                return value
            typed = cast_like(jnp.asarray(value, atom.aval.dtype), atom.aval)
            return self.spread(typed, is_zero(graph, atom))

        for index, eqn in enumerate(graph.eqns):
            chosen = [at for at, var in enumerate(eqn.outvars) if var in needed]
            step = shares.steps[index] if chosen else Step()
            with _jax.context_of(eqn):
                operands = [read(atom, at in step.linear) for at, atom in enumerate(eqn.invars)]
                if not chosen:
                    results = _jax.bind(eqn, operands)
                elif step.inner:
                    results = self._call(eqn, step.inner, operands, chosen)
                    split.update(eqn.outvars[at] for at in chosen)
                else:
                    results = self._apply(eqn, step, operands)
                    split.update(eqn.outvars)
            values.update(zip(eqn.outvars, results))
        return [read(atom, at in wanted) for at, atom in enumerate(graph.outvars)]

    def spread(self, value: Any, is_zero: bool) -> Any:
        """Of a float each share is an equal part, so none outgrows the rest. Else the first is all."""
        if is_float := jnp.issubdtype(value.dtype, jnp.inexact):
            value = cast(value, at_least_float32(value.dtype))
            value = value if is_zero else value / self.split.shards
        shape, axes = (self.split.shards, *value.shape), range(1, value.ndim + 1)
        sharding = self._stated(jax.typeof(value))
        shares = self._placed(lax.broadcast_in_dim(value, shape, axes, out_sharding=sharding))
        if is_zero or is_float:
            return shares
        first = lax.broadcasted_iota(jnp.int32, shape, 0, out_sharding=sharding) == 0
        return self._placed(jnp.where(first, shares, jnp.zeros_like(shares)))

    def _stated(self, aval: Any) -> NamedSharding | None:
        """On explicit axes, the sharding of this value's shares."""
        if not self._is_explicit:
            return None
        spec = PartitionSpec(self.split.axes, *aval.sharding.spec.partitions)
        return NamedSharding(self.split.mesh.abstract_mesh, spec)

    def _placed(self, shares: Any) -> Any:
        mesh, axes = self.split.mesh, self.split.axes
        if self._is_explicit:
            return shares
        free = [PartitionSpec.UNCONSTRAINED] * (shares.ndim - 1)
        return lax.with_sharding_constraint(shares, NamedSharding(mesh, PartitionSpec(axes, *free)))

    @property
    def _is_explicit(self) -> bool:
        return AxisType.Explicit in self.split.mesh.axis_types

    def _apply(self, eqn: JaxprEqn, step: Step, operands: list[Any]) -> list[Any]:
        axes: list[Any] = [0 if at in step.linear else None for at in range(len(operands))]
        if step.rule and (self._is_explicit or eqn.primitive.name not in _BATCHED):
            return [self._in_shards(eqn, step.rule, operands)]
        if not step.rule:
            operands = with_wide_shares(eqn, operands)
            if eqn.primitive.name == "convert_element_type":
                return operands
        if eqn.primitive.name == "reshape" and not eqn.params["dimensions"]:
            aval = eqn.outvars[0].aval  # `vmap` can't infer its explicit sharding.
            shape = self.split.shards, *aval.shape
            return [lax.reshape(operands[0], shape, out_sharding=self._stated(aval))]
        for at, part in enumerate(step.rule.operands if step.rule else ()):
            if isinstance(part, int):
                shape = operands[at].shape
                rows = self.split.shards, shape[part] // self.split.shards
                operands[at] = operands[at].reshape(*shape[:part], *rows, *shape[part + 1 :])
                axes[at] = part
        results = jax.vmap(lambda *each: _jax.bind(eqn, each), in_axes=axes)(*operands)
        return [self._placed(each) for each in results] if step.rule else results

    def _in_shards(self, eqn: JaxprEqn, rule: AxisRule, operands: list[Any]) -> Any:
        """A scatter's base is linear, so it is added afterwards."""
        bases = [x for x, part in zip(operands, rule.operands) if part is rule.results[0]]
        operands = [
            zeros(atom.aval) if part is rule.results[0] else x
            for atom, x, part in zip(eqn.invars, operands, rule.operands)
        ]
        own = _jax.with_variables(eqn, [Var(atom.aval) for atom in eqn.invars])
        alone = _jax.trace(lambda: [], [])
        loop = TileLoop.of(
            Graph(_jax.detached(alone, [own], variables(own.invars), own.outvars)),
            self.split.shards,
            {0: rule},
        )
        given = dict(zip(own.invars, operands))
        fun = shard_by_shard(loop, self.split, combines=False)
        [shares] = fun(*(given[var] for var in loop.arguments))
        dtype = functools.reduce(wider, (each.dtype for each in bases), shares.dtype)
        return sum((cast(each, dtype) for each in bases), cast(shares, dtype))

    def _call(
        self, eqn: JaxprEqn, inner: Shares, operands: list[Any], chosen: Collection[int]
    ) -> list[Any]:
        run = lambda *args: self.run(inner, args, (), chosen)
        if not (view := control(eqn)).is_loop:
            return _jax.remat_like(eqn, run, operands)
        consts, init, xs = view.split_inputs(operands)
        final, ys = view.loop_again(
            lambda carry, row: view.split_results(run(*consts, *carry, *row)), init, xs
        )
        return [jnp.swapaxes(x, 0, 1) if at in chosen else x for at, x in enumerate([*final, *ys])]
