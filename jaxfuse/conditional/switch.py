"""A two-way `lax.cond` that doesn't broadcast its operands under `vmap`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.interpreters.ad import zeros_like_aval

from jaxfuse.graph.splicing import cast_like

# Flat arrays to flat arrays. An output is None where only the other branch has a value to give.
Branch = Callable[..., list[Any]]


def switch(pred: Any, branches: Sequence[Branch], args: Sequence[Any]) -> list[Any]:
    """`branches[pred](*args)`, with zeros for the outputs that the branch leaves out."""
    types = [_output_types(branch, args) for branch in branches]
    avals = [first if second is None else second for first, second in zip(*types, strict=True)]

    def filled(branch: Branch) -> Branch:
        return lambda *args: [
            zeros(aval) if out is None and aval is not None else out
            for out, aval in zip(branch(*args), avals, strict=True)
        ]

    return lax.cond(pred, filled(branches[1]), filled(branches[0]), *args)


def batchable_switch(pred: Any, branches: Sequence[Branch], args: Sequence[Any]) -> list[Any]:
    """`switch` for a pure forward pass. It can't be transposed.

    With a batched predicate `lax.cond` gives each row its own copy of every operand, weights
    included, to keep NaNs out of gradients. A forward pass under a custom VJP needs no such guard.
    """

    @custom_vmap
    def run(pred: Any, args: list[Any]) -> list[Any]:
        return switch(pred, branches, args)

    @run.def_vmap
    def run_rows(rows: int, batched: Any, pred: Any, args: list[Any]) -> tuple[Any, Any]:
        pred_batched, args_batched = batched
        in_axes = tuple(0 if flag else None for flag in args_batched)
        flags = [_batched_outputs(branch, in_axes, rows, args) for branch in branches]
        out_batched = [
            bool(first or second or (pred_batched and None not in (first, second)))
            for first, second in zip(*flags, strict=True)
        ]
        out_axes = [0 if flag else None for flag in out_batched]
        mapped = [jax.vmap(branch, in_axes, out_axes, axis_size=rows) for branch in branches]
        if not pred_batched:
            return batchable_switch(pred, mapped, args), out_batched
        sides = zip(*(branch(*args) for branch in mapped), strict=True)
        return [_select_rows(pred, *side) for side in sides], out_batched

    return run(pred, list(args))


def zeros(aval: Any) -> Any:
    """Zeros of any array type. Those of a key are a key, where a tangent's would be `float0`."""
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return cast_like(jnp.zeros(aval.shape, aval.dtype), aval)
    return zeros_like_aval(aval)


def _output_types(branch: Branch, args: Sequence[Any]) -> list[Any]:
    jaxpr, shapes = jax.make_jaxpr(branch, return_shape=True)(*args)
    avals = iter(jaxpr.out_avals)
    return [None if shape is None else next(avals) for shape in shapes]


def _batched_outputs(
    branch: Branch, in_axes: tuple[int | None, ...], rows: int, args: Sequence[Any]
) -> list[bool | None]:
    """Whether each output differs between rows; None for one that the branch leaves out."""
    found: list[bool | None] = []

    @custom_vmap
    def probe(outs: list[Any]) -> list[Any]:
        return outs

    @probe.def_vmap
    def record(_: int, batched: Any, outs: list[Any]) -> tuple[Any, Any]:
        found[:] = batched[0]
        return outs, batched[0]

    probed = jax.vmap(lambda *args: probe(branch(*args)), in_axes, axis_size=rows)
    shapes = jax.eval_shape(probed, *args)
    return found or [None if shape is None else False for shape in shapes]


def _select_rows(pred: Any, on_false: Any, on_true: Any) -> Any:
    if on_false is None or on_true is None:
        return on_true if on_false is None else on_false
    return jax.vmap(lax.select)(pred, on_true, on_false)
