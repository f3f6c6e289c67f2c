"""The custom VJP of a block without effects: one `cond` forward, and one backward."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

from jaxfuse import compat
from jaxfuse.conditional.divergence import Axes, local_form, rule_may_communicate
from jaxfuse.conditional.sharing import graft, true_by_row, twin_of
from jaxfuse.conditional.switch import Branch, batchable_switch
from jaxfuse.graph import Edit, Graph, Scope, descend
from jaxfuse.graph.primitives import CUSTOM_DERIVATIVES


@dataclasses.dataclass(frozen=True)
class Block:
    """The static part of a block. `branches` are for a false predicate, then a true one."""

    branches: tuple[Branch, ...]
    save_residuals: bool
    divergent_axes: Axes
    # For each of the leading results that only one branch gives, the predicate that takes it.
    owners: tuple[bool, ...] = ()


def run_block(block: Block, pred: Any, args: list[Any]) -> list[Any]:
    outs, twins = _run_with_twins(block, pred, args, true_by_row([pred, *args]))
    active = [pred == owner for owner in block.owners] + [True] * (len(outs) - len(block.owners))
    return [
        out if twin is None else graft(out, twin, rows)
        for out, twin, rows in zip(outs, twins, active, strict=True)
    ]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run_with_twins(block: Block, pred: Any, args: list[Any], by_row: Any) -> Any:
    return _with_twins(batchable_switch(pred, block.branches, args), by_row)


def _with_twins(outs: list[Any], by_row: Any) -> tuple[list[Any], list[Any]]:
    return outs, [twin_of(out, by_row) if _is_inexact(out) else None for out in outs]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Residuals:
    pred: Any
    args: list[Any]
    linearized: list[Any]  # One linear function a branch, or none if residuals are recomputed.
    perturbed: tuple[int, ...] = dataclasses.field(metadata={"static": True})


def _forward(block: Block, pred: Any, primals: list[Any], by_row: Any) -> tuple[Any, _Residuals]:
    args = [primal.value for primal in primals]
    perturbed = tuple(i for i, p in enumerate(primals) if p.perturbed and _is_inexact(p.value))
    if block.save_residuals:
        outs, linearized = _run_and_linearize(block, pred.value, args, perturbed)
    else:
        outs, linearized = run_block(block, pred.value, args), []
    return _with_twins(outs, by_row.value), _Residuals(pred.value, args, linearized, perturbed)


def _backward(block: Block, residuals: _Residuals, cotangents: Any) -> tuple[None, list[Any], None]:
    args, perturbed = residuals.args, residuals.perturbed
    # An unused output gets no cotangent: a zero could meet an infinite derivative.
    used = {
        i: ct
        for i, ct in enumerate(cotangents[1])
        if not isinstance(ct, SymbolicZero) and ct is not None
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
    return None, [grads.get(i) for i in range(len(args))], None


_run_with_twins.defvjp(_forward, _backward, symbolic_zeros=True)


def without_communication(thunk: Callable[[], list[Any]], axes: Axes) -> Callable[[], list[Any]]:
    """`thunk`, with each device keeping its own term wherever a gradient is summed over `axes`."""
    if not axes:
        return thunk

    def as_block(eqn: JaxprEqn) -> Branch:
        call = lambda *args: compat.bind(eqn, args)
        return lambda *args: run_block(Block((call, call), True, axes), True, list(args))

    def rewrite(jaxpr: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
        edit = Edit(Graph(jaxpr))
        for index, eqn in enumerate(jaxpr.eqns):
            if eqn.primitive.name in ("pvary", "psum_invariant") and axes & {*eqn.params["axes"]}:
                edit.replace([index], local_form(eqn, axes), eqn.invars, eqn.outvars)
            elif rule_may_communicate(eqn, axes) and not scope.within(*CUSTOM_DERIVATIVES):
                # Its rule is traced later, so it needs a backward pass that comes here again.
                edit.replace([index], as_block(eqn), eqn.invars, eqn.outvars)
        return edit.finish()

    return lambda: jaxpr_as_fun(descend(jax.make_jaxpr(thunk)(), rewrite))()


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

    owners = (False,) * first.saved_count + (True,) * second.saved_count + block.owners
    saving = dataclasses.replace(block, branches=(run_first, run_second), owners=owners)
    results = run_block(saving, pred, args)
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
