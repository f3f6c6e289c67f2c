"""The custom VJP of a block without effects: one `cond` forward, and one backward."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import jaxpr_as_fun

from jaxfuse.conditional.divergence import without_communication
from jaxfuse.conditional.switch import Branch, batchable_switch


@dataclasses.dataclass(frozen=True)
class Block:
    """The static part of a block. `branches` are for a false predicate, then a true one."""

    branches: tuple[Branch, ...]
    save_residuals: bool
    divergent_axes: frozenset[Any]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def run_block(block: Block, pred: Any, args: list[Any]) -> list[Any]:
    return batchable_switch(pred, block.branches, args)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Residuals:
    pred: Any
    args: list[Any]
    linearized: list[Any]  # One linear function a branch, or none if residuals are recomputed.
    perturbed: tuple[int, ...] = dataclasses.field(metadata={"static": True})


def _forward(block: Block, pred: Any, primals: list[Any]) -> tuple[list[Any], _Residuals]:
    args = [primal.value for primal in primals]
    perturbed = tuple(i for i, p in enumerate(primals) if p.perturbed and _is_inexact(p.value))
    if block.save_residuals:
        outs, linearized = _run_and_linearize(block, pred.value, args, perturbed)
    else:
        outs, linearized = run_block(block, pred.value, args), []
    return outs, _Residuals(pred.value, args, linearized, perturbed)


def _backward(block: Block, residuals: _Residuals, cotangents: list[Any]) -> tuple[None, list[Any]]:
    args, perturbed = residuals.args, residuals.perturbed
    # An unused output gets no cotangent: a zero could meet an infinite derivative.
    used = {
        i: ct
        for i, ct in enumerate(cotangents)
        if not isinstance(ct, SymbolicZero) and ct is not None and _is_inexact(ct)
    }

    def pull_back(side: int) -> list[Any]:
        primals = [args[i] for i in perturbed]
        if residuals.linearized:
            function = residuals.linearized[side]
        else:
            function = _function_of(block.branches[side], args, perturbed)
        shapes = jax.eval_shape(function, *primals)
        present = [i for i in used if shapes[i] is not None]

        def used_outputs(*primals: Any) -> list[Any]:
            outs = function(*primals)
            return [outs[i] for i in present]

        if residuals.linearized:
            pullback = jax.linear_transpose(used_outputs, *primals)
        else:
            pullback = jax.vjp(used_outputs, *primals)[1]
        return list(pullback([used[i] for i in present]))

    sides = [without_communication(partial(pull_back, i), block.divergent_axes) for i in (0, 1)]
    grads = dict(zip(perturbed, jax.lax.cond(residuals.pred, sides[1], sides[0]), strict=True))
    return None, [grads.get(i) for i in range(len(args))]


run_block.defvjp(_forward, _backward, symbolic_zeros=True)


def _run_and_linearize(
    block: Block, pred: Any, args: list[Any], perturbed: tuple[int, ...]
) -> tuple[list[Any], list[Any]]:
    """Runs a block whose branches also return their residuals. Gives the outputs and the JVPs."""
    first, second = (_Linearization(branch, args, perturbed) for branch in block.branches)

    def run_first(*args: Any) -> list[Any]:
        outs, saved = first.run(*args)
        return [*saved, *[None] * second.saved_count, *outs]

    def run_second(*args: Any) -> list[Any]:
        outs, saved = second.run(*args)
        return [*[None] * first.saved_count, *saved, *outs]

    results = run_block(dataclasses.replace(block, branches=(run_first, run_second)), pred, args)
    middle, end = first.saved_count, first.saved_count + second.saved_count
    return results[end:], [
        first.jvp(args, results[:middle]),
        second.jvp(args, results[middle:end]),
    ]


class _Linearization:
    """A branch traced together with its residuals. Those that are inputs are not copied."""

    def __init__(self, branch: Branch, args: list[Any], perturbed: tuple[int, ...]) -> None:
        def linearize(*args: Any) -> tuple[Any, Any]:
            function = _function_of(branch, args, perturbed)
            outs, jvp = jax.linearize(function, *(args[i] for i in perturbed))
            return jvp, outs

        self._traced, shapes = jax.make_jaxpr(linearize, return_shape=True)(*args)
        jvp_leaves, jvp_tree = jax.tree.flatten(shapes[0])
        self._jvp_tree: Any = jvp_tree
        self._out_tree: Any = jax.tree.structure(shapes[1])
        positions = {id(var): i for i, var in enumerate(self._traced.jaxpr.invars)}
        residuals = self._traced.jaxpr.outvars[: len(jvp_leaves)]
        self._forwarded = [positions.get(id(atom)) for atom in residuals]
        self.saved_count = self._forwarded.count(None)

    def run(self, *args: Any) -> tuple[list[Any], list[Any]]:
        results = jaxpr_as_fun(self._traced)(*args)
        saved = [results[i] for i, source in enumerate(self._forwarded) if source is None]
        return self._out_tree.unflatten(results[len(self._forwarded) :]), saved

    def jvp(self, args: list[Any], saved: list[Any]) -> Callable[..., list[Any]]:
        stored = iter(saved)
        return self._jvp_tree.unflatten(
            [next(stored) if source is None else args[source] for source in self._forwarded]
        )


def _function_of(branch: Branch, args: Sequence[Any], positions: tuple[int, ...]) -> Branch:
    """`branch` as a function of the arguments at `positions` alone."""

    def function(*values: Any) -> list[Any]:
        given = dict(zip(positions, values, strict=True))
        return branch(*(given.get(i, arg) for i, arg in enumerate(args)))

    return function


def _is_inexact(value: Any) -> bool:
    return jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact)
