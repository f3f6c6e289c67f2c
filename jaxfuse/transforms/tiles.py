"""Running a loop on one tile of its rows, and putting the tiles' results together."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from jax.sharding import NamedSharding, PartitionSpec

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse._jax.casts import cast_like, retype, vary, zeros
from jaxfuse.analysis import purity
from jaxfuse.analysis.axes import shifted
from jaxfuse.analysis.shardings import spec_of, without
from jaxfuse.analysis.tile_loops import TileLoop, accumulator_dtype
from jaxfuse.analysis.zeros import is_zero
from jaxfuse.ir import (
    Control,
    Form,
    Graph,
    bodies,
    control,
    form_of,
    holds,
    is_inexact,
    primitives,
    rule_for,
)
from jaxfuse.ir.axis_rules import AxisRule, Part, Partial
from jaxfuse.ir.source import is_library_function
from jaxfuse.transforms.sums import cast, widened, with_wide_shares
from jaxfuse.transforms.switch import switch, switch_p
from jaxfuse.transforms.windows import Window, in_window

COMBINE: dict[Partial, Callable[[Any, Any], Any]] = {
    Partial.SUM: lax.add,
    Partial.MAX: lax.max,
    Partial.MIN: lax.min,
    Partial.ALL: lax.bitwise_and,
    Partial.ANY: lax.bitwise_or,
}

CUSTOM_VJP_UNDER_TRANSFORMATION = (
    "the work holds a custom VJP, and a transformation around the step may differentiate it"
)

_Values = dict[tuple[Var, Part], Any]


@dataclasses.dataclass(frozen=True)
class Tile:
    """Rows `start` to `start + size`, of `rows`. `start` may be traced."""

    rows: int
    size: int
    start: Any
    # The tile is one device's shard, inside a `shard_map` that the equations weren't traced in.
    is_shard: bool = False
    # It runs a loop, whose totals add up over the trips.
    in_loop: bool = False

    def resized(self, length: int) -> int:
        return length // self.rows * self.size

    def take(self, value: Any, axis: int | None) -> Any:
        if axis is None:
            return value
        span = jnp.shape(value)[axis] // self.rows
        return lax.dynamic_slice_in_dim(
            value, self.start * span, self.size * span, axis, allow_negative_indices=False
        )

    def gather(self, total: Any, value: Any, part: Part) -> Any:
        """`total`, which holds the tiles before this one, with this tile's `value` in it."""
        if part is None:
            return value
        if isinstance(part, Partial):
            new = COMBINE[part](total, value.astype(total.dtype))
        else:
            start = self.start * (total.shape[part] // self.rows)
            new = lax.dynamic_update_slice_in_dim(
                total, value, start, part, allow_negative_indices=False
            )
        # Where nothing checks varying axes, JAX drops them from a result, but a loop needs them kept.
        axes = _jax.varying_axes(jax.typeof(total))
        return new if _jax.checks_varying_axes() else retype(new, axes, axes)

    def run(self, loop: TileLoop, operands: Sequence[Any]) -> Iterator[Any]:
        """From the tile's part of each of the loop's inputs, its part of each output.

        Each is yielded as soon as it is traced, so that a caller can use it up there.
        """
        values: _Values = dict(zip(loop.inputs, operands, strict=True))
        read = {source for sources in loop.sources for source in sources}
        for number, (index, rule) in enumerate(loop.steps):
            eqn = loop.graph.eqns[index]
            if rule.operands[:1] == (Partial.SUM,) and (base := _zeros_under(loop, eqn, values)):
                values.setdefault((base, Partial.SUM), jnp.zeros_like(values[base, None]))
            self._apply(eqn, rule, values, widen=number not in read)
            yield from (
                values[v, loop.outputs[v]] for v in eqn.outvars if loop.yields.get(v) == number
            )

    def _read(self, values: _Values, atom: Atom, part: Part) -> Any:
        if isinstance(atom, Var) and (atom, part) in values:
            return values[atom, part]
        whole = self._constant(atom.val) if isinstance(atom, Literal) else values[atom, None]
        if part is Partial.SUM and self.in_loop and is_inexact(atom):
            # In one tile alone it would cancel against the others' totals, not on each trip.
            own = widened(whole) * (self.size / self.rows)
            return vary(own, _jax.varying_axes(jax.typeof(self.start)))
        if isinstance(part, Partial):  # A whole term of a sum counts in one tile only.
            return jnp.where(self.start == 0, whole, jnp.zeros_like(whole))
        return self.take(whole, part)

    def _constant(self, value: Any) -> Any:
        return _jax.off_mesh(value) if self.is_shard else value

    def _apply(self, eqn: JaxprEqn, rule: AxisRule, values: _Values, widen: bool = False) -> None:
        tile = dataclasses.replace(self, in_loop=True) if form_of(eqn) is Form.SCAN else self
        operands = [tile._read(values, atom, part) for atom, part in zip(eqn.invars, rule.operands)]
        mesh = jax.sharding.get_abstract_mesh()
        with _jax.context_of(eqn, mesh if self.is_shard else None):
            if rule.inner:
                results = tile._call(eqn, rule, operands)
            elif {*rule.operands} == {Partial.SUM}:
                results = self._on_shares(eqn, rule, operands)
            elif self.is_shard and eqn.primitive.name in primitives.PLACEMENTS:
                results = [_placed_in_shard(eqn, *operands)]
            elif rule.positional:
                results = [self._positional(eqn, rule, operands, widen)]
            else:
                params = self._resized_params(eqn, rule)
                if rule.operands[:1] == (Partial.SUM,):  # A scatter takes its own type only.
                    operands[0] = cast(operands[0], eqn.invars[0].aval.dtype)
                if widen and rule.results == (Partial.SUM,):
                    widen_sum(eqn, operands, params)
                results = _jax.bind(eqn, operands, **params)
        values.update(zip(zip(eqn.outvars, rule.results), results))

    def _on_shares(self, eqn: JaxprEqn, rule: AxisRule, shares: Sequence[Any]) -> Sequence[Any]:
        shares = with_wide_shares(eqn, shares)
        if eqn.primitive.name == "convert_element_type":
            return shares
        whole = dataclasses.replace(self._whole(eqn), beside=rule.beside)
        return _jax.bind(eqn, shares, **self._resized_params(eqn, whole))

    def _positional(self, eqn: JaxprEqn, rule: AxisRule, operands: list[Any], widen: bool) -> Any:
        pairs = zip((*eqn.invars, *eqn.outvars), (*rule.operands, *rule.results))
        axis, length = next((p, atom.aval.shape[p]) for atom, p in pairs if isinstance(p, int))
        span = length // self.rows
        window = Window(axis, self.start * span, self.size * span)
        params = self._resized_params(eqn, rule)
        if widen and rule.results == (Partial.SUM,):
            widen_sum(eqn, operands, params)
        return in_window(eqn, window, operands, params)

    def _resized_params(self, eqn: JaxprEqn, rule: AxisRule) -> dict[str, Any]:
        params: dict[str, Any] = {}
        if self.is_shard:
            names = (name for name in ("sharding", "out_sharding") if name in eqn.params)
            params = {name: _in_shard(eqn.params[name]) for name in names}
        if eqn.primitive.name == "pallas_call" and isinstance(axis := rule.results[0], int):
            length = self.resized(eqn.outvars[0].aval.shape[axis])
            return _jax.with_shorter_grid(eqn, (*rule.operands, *rule.results), length)
        if sized := rule_for(eqn).shape_param:
            name, whose = sized
            numbers = eqn.params.get("dimension_numbers")
            for own in (*rule.beside, rule):
                axis = own.results[0] if whose == "result" else own.operands[0]
                picks = own.positional and whose == "operand"  # Its slices have size 1 there.
                picks = picks or axis in getattr(numbers, "operand_batching_dims", ())
                if isinstance(axis, int) and not picks:
                    sizes = list(params.get(name, eqn.params[name]))
                    sizes[axis] = self.resized(sizes[axis]) if own is rule else 1
                    params[name] = tuple(sizes)
        return params

    def _call(self, eqn: JaxprEqn, rule: AxisRule, operands: list[Any]) -> Sequence[Any]:
        view = control(eqn)
        inner = [(_traced_to(body, eqn), rules) for body, rules in zip(bodies(eqn), rule.inner)]
        if view.form is Form.SCAN:
            return self._scan(view, rule, operands)
        given = view.inputs(rule.operands)
        funs = [functools.partial(self._run_body, *each, given, rule.results) for each in inner]
        if len(funs) > 1:  # Branches must agree in their types.
            funs = [functools.partial(_with_wide_sums, fun, rule.results) for fun in funs]
        if eqn.primitive is switch_p:
            return switch(operands[0], funs, operands[1:], eqn.params["derivative"])
        if view.form is Form.COND:
            return _jax.cond_like(eqn, funs, operands)
        if view.form is Form.CHECKPOINT:
            return _jax.remat_like(eqn, funs[0], operands)
        return funs[0](*operands)  # Without its custom rule: see `derivatives_differ`.

    def _scan(self, loop: Control, rule: AxisRule, operands: list[Any]) -> list[Any]:
        given = [shifted(p, -loop.is_stacked_input(at)) for at, p in enumerate(rule.operands)]
        wanted = [shifted(p, -loop.is_stacked_result(at)) for at, p in enumerate(rule.results)]
        consts, init, stacks = loop.split_inputs(operands)
        init = _widened_sums(init, rule.results)

        def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
            args = (*consts, *carry, *xs)
            carry, ys = loop.split_results(
                self._run_body(loop.body, rule.inner[0], given, wanted, *args)
            )
            return _widened_sums(carry, rule.results), ys

        carry, ys = loop.loop_again(step, init, stacks)
        return [*carry, *ys]

    def _run_body(
        self,
        body: ClosedJaxpr,
        rules: Mapping[int, AxisRule],
        given: Sequence[Part],
        wanted: Sequence[Part],
        *operands: Any,
    ) -> list[Any]:
        consts = zip(body.jaxpr.constvars, map(self._constant, body.consts))
        values: _Values = {(var, None): value for var, value in consts}
        values.update(zip(zip(body.jaxpr.invars, given), operands))
        for index, eqn in enumerate(body.eqns):
            self._apply(eqn, rules.get(index) or self._whole(eqn), values)
        return [self._read(values, atom, part) for atom, part in zip(body.jaxpr.outvars, wanted)]

    def _whole(self, eqn: JaxprEqn) -> AxisRule:
        # In a shard, bodies are traced again too, since their types name the outer mesh.
        again = self.is_shard and eqn.primitive.name in primitives.RESIZABLE
        inner: tuple[dict[int, AxisRule], ...] = tuple({} for _ in bodies(eqn)) if again else ()
        return AxisRule((None,) * len(eqn.invars), (None,) * len(eqn.outvars), inner)


def _zeros_under(loop: TileLoop, eqn: JaxprEqn, values: _Values) -> Var | None:
    """What a scatter adds to, if that is zero. XLA then scatters straight into the total."""
    base = eqn.invars[0]
    is_whole = (
        eqn.primitive.name == "scatter-add" and isinstance(base, Var) and (base, None) in values
    )
    return base if is_whole and is_zero(loop.graph, base) else None


def _widened_sums(values: Sequence[Any], parts: Sequence[Part]) -> list[Any]:
    return [widened(x) if part is Partial.SUM else x for x, part in zip(values, parts)]


def _with_wide_sums(fun: Callable[..., list[Any]], parts: Sequence[Part], *args: Any) -> list[Any]:
    return _widened_sums(fun(*args), parts)


def _in_shard(sharding: Any) -> NamedSharding | None:
    """What is left of a sharding on the mesh axes that aren't manual here."""
    mesh = jax.sharding.get_abstract_mesh()
    if not isinstance(sharding, NamedSharding) or mesh.are_all_axes_manual:
        return None
    entries = sharding.spec.partitions
    spec = without(spec_of(sharding.spec, len(entries)), mesh.manual_axes)
    free = PartitionSpec.UNCONSTRAINED
    kept = (free if entry is free else axes or None for entry, axes in zip(entries, spec))
    return NamedSharding(mesh, PartitionSpec(*kept))


def _placed_in_shard(eqn: JaxprEqn, value: Any) -> Any:
    if eqn.primitive.name == "reshard":
        sharding = _in_shard(eqn.outvars[0].aval.sharding)
        return jax.sharding.reshard(value, sharding) if sharding else value
    sharding = _in_shard(eqn.params["sharding"])
    return lax.with_sharding_constraint(value, sharding) if sharding else value


def _traced_to(body: ClosedJaxpr, caller: JaxprEqn) -> ClosedJaxpr:
    """The body of a library's custom rule, with the user's line, which only the call has."""
    if caller.primitive.name not in primitives.CUSTOM_DERIVATIVES or not is_library_function(body):
        return body
    line = caller.source_info.traceback
    eqns = [eqn.replace(source_info=eqn.source_info.replace(traceback=line)) for eqn in body.eqns]
    return _jax.rebuild(body, eqns)


def widen_sum(eqn: JaxprEqn, operands: list[Any], params: dict[str, Any]) -> None:
    """Has a narrow sum computed in float32, so that a share neither rounds nor overflows."""
    wide = accumulator_dtype(eqn.outvars[0], Partial.SUM)
    if wide == eqn.outvars[0].aval.dtype:
        return
    if eqn.primitive.name in primitives.CONTRACTIONS:
        params["preferred_element_type"] = wide
    elif eqn.primitive.name == "reduce_sum":
        operands[0] = lax.convert_element_type(operands[0], wide)


def empty_total(var: Var, part: Part) -> Any:
    """What `Tile.gather` starts from."""
    aval, dtype = var.aval, accumulator_dtype(var, part)
    if jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
        return zeros(aval)
    fill: Any = 0
    if part is Partial.ALL:
        fill = ~jnp.zeros((), dtype)
    elif part in (Partial.MAX, Partial.MIN):
        if jnp.issubdtype(dtype, jnp.inexact):
            # Some 8-bit floats have no infinity.
            has_infinity = np.isinf(np.array(np.inf).astype(dtype))
            highest = np.inf if has_infinity else float(jnp.finfo(dtype).max)
            limits: Any = (-highest, highest)
        else:
            limits = (
                (False, True)
                if dtype == jnp.bool_
                else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
            )
        fill = limits[part is Partial.MIN]
    return cast_like(jnp.full(aval.shape, fill, dtype), aval.update(weak_type=False))


def restated(graph: Graph, var: Var, value: Any) -> Any:
    """`value`, with the sharding that the program states for `var`. Tiles don't hand that on."""
    if (eqn := _constraint_on(graph, var)) is None or eqn.outvars[0].aval.shape != var.aval.shape:
        return value
    with _jax.context_of(eqn):
        return _jax.bind(eqn, [value])[0]


def _constraint_on(graph: Graph, atom: Atom) -> JaxprEqn | None:
    if (index := graph.producer_of(atom)) is None:
        return None
    eqn = graph.eqns[index]
    if eqn.primitive.name in primitives.RESIZABLE:
        body = Graph(bodies(eqn)[0])
        return _constraint_on(body, body.outvars[eqn.outvars.index(atom)])
    return eqn if eqn.primitive.name == "sharding_constraint" else None


def derivatives_differ(loop: TileLoop) -> bool:
    """Whether tiles would be differentiated otherwise than the loop, and need its derivative.

    They would for a custom rule, which can't be resized, and for ties in a maximum over rows.
    """
    custom = any(holds(loop.graph.eqns[i], primitives.CUSTOM_DERIVATIVES) for i in loop.rules)
    return custom or any({Partial.MAX, Partial.MIN} & {*rule.results} for _, rule in loop.steps)


def holds_custom_vjp(loop: TileLoop, *beside: int) -> bool:
    """Whether tiles need a derivative that holds one. JAX fails to batch such a rule."""
    if not derivatives_differ(loop):
        return False
    eqns = [loop.graph.eqns[index] for index in (*loop.rules, *beside)]
    inner = (each for eqn in eqns for each in purity.contents(eqn, rules=True))
    return any(eqn.primitive.name in primitives.CUSTOM_VJPS for eqn in inner)
