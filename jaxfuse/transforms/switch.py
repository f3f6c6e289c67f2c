"""A two-way `cond` that stays cheap and right under the transformations that come after it.

`lax.cond` under `grad` stores the residuals of both branches. Under a `vmap` over its predicate it
gives each row a copy of every operand: weights are multiplied, and `rbg` keys draw other bits. And
where the predicate differs between devices, its gradient hangs. This primitive is a `cond` to every
pass and to XLA, with rules of its own for those cases. Its branches must be pure.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun, primitives, set_current_trace
from jax.interpreters import ad, partial_eval

from jaxfuse import _jax
from jaxfuse._jax import Aval
from jaxfuse._jax.casts import cast_like, zeros
from jaxfuse.analysis import purity
from jaxfuse.analysis.propagation import propagate
from jaxfuse.ir.primitives import CUSTOM_VJPS
from jaxfuse.transforms.convolutions import with_fast_convolutions
from jaxfuse.transforms.divergence import (
    divergent_axes,
    localized,
    vary_operands,
    without_communication,
)
from jaxfuse.transforms.splicing import FlatFunction, with_jvp

_BATCHED_FIRST = CUSTOM_VJPS | {"custom_vmap_call"}


@dataclasses.dataclass(frozen=True)
class Derivative:
    """How a switch is differentiated.

    Attributes:
        recomputes: Whether the backward pass runs the branch again, or reads its residuals.
        guarded: Whether rows of a `vmap` that skip a branch get exact zeros from it, as under
            `lax.cond`. Otherwise they get zero times its slope, as under `jnp.where`.
        stands_in: Whether the branches are equal. Then the first runs, and the second is
            differentiated in its place. Unlike a `custom_jvp`, that survives transposition.
    """

    recomputes: bool
    guarded: bool
    stands_in: bool = False


def switch(
    pred: Any, branches: Sequence[FlatFunction], operands: Sequence[Any], derivative: Derivative
) -> list[Any]:
    """`branches[pred](*operands)`."""
    axes = divergent_axes(pred)
    avals = [jax.typeof(operand) for operand in operands]
    traced = [_jax.trace(branch, avals) for branch in branches]
    # What the branches close over becomes an operand, so that transformations reach it.
    closed_over = {id(const): const for each in traced for const in each.consts}
    operands = [*closed_over.values(), *operands]
    results = [joined(*pair) for pair in zip(*(each.out_avals for each in traced), strict=True)]

    def opened(branch: ClosedJaxpr) -> FlatFunction:
        def run(*args: Any) -> list[Any]:
            consts = map(dict(zip(closed_over, args)).get, map(id, branch.consts))
            outs = jax.core.eval_jaxpr(branch.jaxpr, [*consts], *args[len(closed_over) :])
            return list(map(cast_like, outs, results))

        return localized(run, [jax.typeof(operand) for operand in operands], axes)

    varying = vary_operands(operands, axes)
    sides = (_jax.trace(opened(each), [jax.typeof(x) for x in varying]) for each in traced)
    return _bind(pred, [without_communication(side, axes) for side in sides], varying, derivative)


def joined(first: Aval, second: Aval) -> Aval:
    """The type that the results of both branches can be cast to."""
    # Where nothing checks varying axes, JAX drops them from whatever it computes, cotangents too.
    join = operator.or_ if _jax.checks_varying_axes() else operator.and_
    return first.update(
        weak_type=first.weak_type and second.weak_type,
        manual_axis_type=first.mat.update(varying=join(first.mat.varying, second.mat.varying)),
    )


def _bind(
    pred: Any, branches: Sequence[ClosedJaxpr], operands: Sequence[Any], derivative: Derivative
) -> list[Any]:
    index = lax.convert_element_type(pred, jnp.int32)
    branches = tuple(with_fast_convolutions(each, everywhere=True) for each in branches)
    return switch_p.bind(index, *operands, branches=branches, derivative=derivative)


class _Linearized:
    """A branch in two parts: one yields its results and residuals, the other its tangents."""

    def __init__(self, branch: ClosedJaxpr, moved: Sequence[bool]) -> None:
        self._linear: Any = None
        # For each residual, the operand that it is, if any. Those are not copied.
        self._sources: list[int | None] = []
        fixed: list[Any] = []

        def forward(*args: Any) -> list[Any]:
            varied = itertools.compress(args, moved)
            results, linear = jax.linearize(_function_of(branch, args, moved), *varied)
            residuals, self._linear = jax.tree.flatten(linear)
            operands = {id(arg): at for at, arg in enumerate(args)}
            self._sources += [operands.get(id(each)) for each in residuals]
            fixed.extend(map(jax.typeof, residuals))
            return [*results, *(x for x, at in zip(residuals, self._sources) if at is None)]

        self._forward, self._count = _jax.trace(forward, branch.in_avals), len(branch.out_avals)
        self.stored = self._forward.out_avals[self._count :]
        types = [aval.to_tangent_aval() for aval in itertools.compress(branch.in_avals, moved)]
        self._tangents = _jax.trace(
            lambda *args: self._linear.unflatten(args[: len(fixed)])(*args[len(fixed) :]),
            [*fixed, *types],
        )
        self.moves = list(map(bool, propagate(self._tangents, [0] * len(fixed) + [1] * len(types))))

    def run(self, *operands: Any) -> tuple[list[Any], list[Any]]:
        outs = jaxpr_as_fun(self._forward)(*operands)
        return outs[: self._count], outs[self._count :]

    def tangents(self, operands: Sequence[Any], stored: Sequence[Any], *tangents: Any) -> list[Any]:
        given = iter(stored)
        residuals = [next(given) if at is None else operands[at] for at in self._sources]
        return jaxpr_as_fun(self._tangents)(*residuals, *tangents)


def _jvp(
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    branches: Sequence[ClosedJaxpr],
    derivative: Derivative,
) -> tuple[list[Any], list[Any]]:
    """One switch for the results, by the forward rules of custom derivatives, and one that is linear."""
    index, *operands = primals
    moved = [not isinstance(tangent, ad.Zero) for tangent in tangents[1:]]
    moving_in = list(itertools.compress(tangents[1:], moved))
    if derivative.stands_in:
        jvp, moves = _jax.jvp_jaxpr(branches[1], moved, False)
        return _jax.with_tangents(jaxpr_as_fun(jvp)(*operands, *moving_in), moves)
    try:
        sides = [_Linearized(branch, moved) for branch in branches]
    except Exception:  # Some custom rules have only a forward mode. Other errors come again here.
        jvps, moves = _jvps(branches, moved)
        both = switch(index, list(map(jaxpr_as_fun, jvps)), [*operands, *moving_in], derivative)
        return _jax.with_tangents(both, moves)
    moves = [any(pair) for pair in zip(*(side.moves for side in sides))]
    keeping = [] if derivative.recomputes else sides

    def forward(side: _Linearized) -> list[Any]:
        results, stored = side.run(*operands)
        slots = (stored if each is side else map(zeros, each.stored) for each in keeping)
        return [*results, *itertools.chain(*slots)]

    outs = iter(switch(index, [_pruned(forward, side) for side in sides], [], derivative))
    results = [next(outs) for _ in moves]
    kept = {side: [next(outs) for _ in side.stored] for side in keeping}

    def linear(side: _Linearized) -> list[Any]:
        def from_residuals(*stored: Any) -> list[Any]:
            return list(itertools.compress(side.tangents(operands, stored, *moving_in), moves))

        if derivative.recomputes:
            return from_residuals(*side.run(*operands)[1])
        axes = divergent_axes(index)
        return list(localized(from_residuals, side.stored, axes)(*kept[side]))

    if keeping:  # A row that skipped a branch has zeros for its residuals, which may be divisors.
        derivative = dataclasses.replace(derivative, guarded=True)
    linears = [_pruned(linear, side) for side in sides]
    moving = switch(index, linears, [], derivative) if any(moves) else []
    return _jax.with_tangents([*results, *moving], moves)


def _jvps(
    branches: Sequence[ClosedJaxpr], moved: Sequence[bool]
) -> tuple[list[ClosedJaxpr], list[bool]]:
    """Each branch with tangents, and which results have one in either."""
    flags = (_jax.jvp_jaxpr(branch, moved, False)[1] for branch in branches)
    moves = [any(pair) for pair in zip(*flags)]
    return [_jax.jvp_jaxpr(branch, moved, moves)[0] for branch in branches], moves


def _partial_eval(
    trace: Any, *args: Any, branches: Sequence[ClosedJaxpr], derivative: Derivative
) -> list[Any]:
    """A switch that yields both known and unknown results becomes a `cond`, which JAX can split."""
    unknown = [int(not trace.to_jaxpr_tracer(arg).is_known()) for arg in args]
    depend = zip(*(propagate(branch, unknown[1:]) for branch in branches))
    if any(unknown[1:]) and not all(map(any, depend)):
        with set_current_trace(trace):
            return primitives.cond_p.bind(*args, branches=branches)
    params = {"branches": branches, "derivative": derivative}
    return trace.default_process_primitive(switch_p, args, params)


def _transpose(
    cotangents: Sequence[Any],
    index: Any,
    *operands: Any,
    branches: Sequence[ClosedJaxpr],
    derivative: Derivative,
) -> list[Any]:
    linear = [ad.is_undefined_primal(operand) for operand in operands]
    # An unused result gets no cotangent: a zero could meet an infinite slope.
    used = [not isinstance(cotangent, ad.Zero) for cotangent in cotangents]
    if not any(used):
        return [None] * (1 + len(operands))

    def pull_back(branch: ClosedJaxpr) -> list[Any]:
        results = list(itertools.compress(branch.jaxpr.outvars, used))
        needed = _jax.without_dead_code(_jax.rebuild(branch, branch.eqns, results))
        fun = _function_of(needed, operands, linear)
        types = map(zeros, itertools.compress(branch.in_avals, linear))
        return list(jax.linear_transpose(fun, *types)([*itertools.compress(cotangents, used)]))

    gradients = iter(switch(index, [_pruned(pull_back, each) for each in branches], [], derivative))
    return [None, *(next(gradients) if each else None for each in linear)]


def _pruned(fun: Any, *args: Any) -> FlatFunction:
    """`fun(*args)` as a branch that closes over no more than it needs."""
    return lambda: jaxpr_as_fun(_jax.without_dead_code(_jax.trace(lambda: fun(*args), [])))()


def _function_of(jaxpr: ClosedJaxpr, args: Sequence[Any], chosen: Sequence[bool]) -> FlatFunction:
    """`jaxpr` as a function of the chosen arguments alone."""

    def function(*values: Any) -> list[Any]:
        given = iter(values)
        return jaxpr_as_fun(jaxpr)(*(next(given) if own else x for x, own in zip(args, chosen)))

    return function


def _batch(
    axis: Any,
    args: Sequence[Any],
    dims: Sequence[int | None],
    *,
    branches: Sequence[ClosedJaxpr],
    derivative: Derivative,
) -> tuple[list[Any], list[int | None]]:
    if dims[0] is not None:
        index = _jax.row_type(jax.typeof(args[0]), axis)
        if axis.spmd_name:  # Not every JAX can batch a `checkpoint` over a mesh axis.
            derivative = dataclasses.replace(derivative, recomputes=False)
        both = _jax.trace(_both_sides(branches, derivative), [index, *branches[0].in_avals])
        batched, found = _jax.batch_jaxpr(both, axis, tuple(dims))
        return jaxpr_as_fun(batched)(*args), list(found)
    sides = [_jax.batch_jaxpr(branch, axis, tuple(dims[1:])) for branch in branches]
    wanted = [a if b is None else b for a, b in zip(*(found for _, found in sides))]

    def aligned(side: ClosedJaxpr, found: Sequence[int | None], *operands: Any) -> list[Any]:
        results = jaxpr_as_fun(side)(*operands)
        return [_jax.move_rows(axis, *each) for each in zip(found, wanted, results)]

    rows = [functools.partial(aligned, *side) for side in sides]
    return switch(args[0], rows, args[1:], derivative), wanted


def _both_sides(branches: Sequence[ClosedJaxpr], derivative: Derivative) -> FlatFunction:
    """A switch as a select, for a `vmap` whose rows choose differently."""
    sides = list(map(jaxpr_as_fun, branches))
    if not derivative.guarded:
        return functools.partial(_selecting, sides, False)
    if derivative.recomputes:
        sides = list(map(jax.checkpoint, sides))
    # JAX can't batch the tangent of a custom VJP, and traces a rule after the axis has lost its name.
    inner = (e for each in branches for eqn in each.eqns for e in purity.contents(eqn, rules=True))
    manual = {*jax.sharding.get_abstract_mesh().manual_axes}
    names_rows = any(_jax.named_axes(branch) - manual for branch in branches)
    if names_rows or any(eqn.primitive.name in _BATCHED_FIRST for eqn in inner):
        return functools.partial(_selecting, sides, True)

    def jvp(primals: Sequence[Any], moved: Sequence[bool], tangents: Sequence[Any]) -> Any:
        """Only the tangents get a copy for each row, so the rows still share the weights."""
        index, *operands = primals
        jvps, moves = _jvps([_jax.trace(f, branches[0].in_avals) for f in sides], moved[1:])

        def part(chosen: slice, given: Callable[[int], Sequence[Any]]) -> list[Any]:
            def side(at: int, *operands: Any) -> list[Any]:
                return jaxpr_as_fun(jvps[at])(*operands, *given(at))[chosen]

            both = [functools.partial(side, at) for at in (0, 1)]
            forms = (
                _pruned(_selecting, both, guards, index, *operands) for guards in (False, True)
            )
            return switch(False, list(forms), [], Derivative(True, False, stands_in=True))

        none = lambda _: [zeros(jax.typeof(each)) for each in tangents]
        own = lambda at: [select(index == at, *pair) for pair in zip(none(at), tangents)]
        moving = part(slice(len(moves), None), own) if any(moves) else []
        return [*part(slice(len(moves)), none), *moving], moves

    return with_jvp(functools.partial(_selecting, sides, False), jvp)


def _selecting(
    sides: Sequence[FlatFunction], guards: bool, index: Any, *operands: Any
) -> list[Any]:
    """With `guards`, each row gets its own copy of the operands, through which no NaN leaks."""
    given = (guard(index == at, operands) if guards else operands for at in (0, 1))
    cases = (side(*each) for side, each in zip(sides, given))
    return [select(index, *pair) for pair in zip(*cases)]


def select(pred: Any, on_false: Any, on_true: Any) -> Any:
    """`jnp.where` on a scalar, for any dtype, that keeps weak types."""
    return lax.select_n(pred.astype(bool), on_false, on_true)


def guard(taken: Any, operands: Sequence[Any]) -> list[Any]:
    """The operands, with no derivative unless `taken` holds."""
    return [
        select(taken, _frozen(x), x) if _jax.has_tangent(jax.typeof(x)) else x for x in operands
    ]


def _frozen(value: Any) -> Any:
    """`lax.stop_gradient` lets the gradient of a quantized value through."""
    if not jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.extended):
        return lax.stop_gradient(value)
    without_tangents = lambda args, moved, tangents: (list(args), [False])
    return with_jvp(lambda x: [x], without_tangents)(value)[0]


switch_p = _jax.variant_of(primitives.cond_p, "derivative", batch=_batch)
ad.primitive_jvps[switch_p] = _jvp
ad.primitive_transposes[switch_p] = _transpose
partial_eval.custom_partial_eval_rules[switch_p] = _partial_eval
