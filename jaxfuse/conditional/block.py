"""The public function: checks its arguments, and traces both sides over one list of inputs."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxfuse import compat
from jaxfuse.conditional.divergence import (
    check_no_collectives,
    check_no_shared_refs,
    localized,
    vary_input,
)
from jaxfuse.conditional.effects import recomputing
from jaxfuse.conditional.switch import Branch, switch, zeros
from jaxfuse.conditional.vjp import Block, run_block, without_communication
from jaxfuse.graph import holds, nbytes, primitives, variables
from jaxfuse.graph.splicing import cast_like


def conditional_block(
    pred: Any,
    body: Callable[..., Any],
    *operands: Any,
    otherwise: Callable[..., Any] | None = None,
    residuals: Literal["recompute", "save"] = "recompute",
) -> Any:
    """Runs `body(*operands)`, forward and backward, only if `pred` holds.

    Args:
        pred: A bool or an array of one element. `None` holds if no operand is empty.
        body: The work to skip. Gradients reach its operands and what it closes over.
        *operands: Pytrees of arrays.
        otherwise: Gives the result of a skipped block, from the same operands. Zeros by default.
        residuals: `"recompute"` stores the inputs and the results of effects, and runs the rest
            of the body again in the backward pass. `"save"` stores what the backward pass needs.

    Returns:
        `body(*operands)` if `pred` holds, else `otherwise(*operands)`.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> root = lambda x: conditional_block(x > 0, jnp.sqrt, x)
        >>> float(jax.grad(root)(4.0)), float(jax.grad(root)(-4.0))
        (0.25, 0.0)
    """
    if not callable(body):
        raise TypeError(f"body must be callable, got {type(body).__name__}")
    if otherwise is not None and not callable(otherwise):
        raise TypeError(f"otherwise must be callable or None, got {type(otherwise).__name__}")
    if residuals not in ("recompute", "save"):
        raise ValueError(f"residuals must be 'recompute' or 'save', got {residuals!r}")
    if pred is None:
        pred = all(jnp.size(leaf) > 0 for leaf in jax.tree.leaves(operands))
        if not pred and otherwise is not None:
            return otherwise(*operands)  # The body may not even trace on empty arrays.
    pred = _as_scalar_bool(pred)

    taken, shapes = jax.make_jaxpr(lambda: body(*operands), return_shape=True)()
    if otherwise is None:
        skipped = jax.make_jaxpr(lambda: [zeros(aval) for aval in taken.out_avals])()
    else:
        skipped, other_shapes = jax.make_jaxpr(lambda: otherwise(*operands), return_shape=True)()
        _check_same_types(shapes, other_shapes)
    sides = skipped, taken
    # XLA may copy what a branch hands on unchanged, unless that is branch 0.
    if _bytes_handed_on(taken) > _bytes_handed_on(skipped):
        pred, sides = ~pred, (taken, skipped)
    outs = _run(pred, sides, save_residuals=residuals == "save")
    return jax.tree.unflatten(jax.tree.structure(shapes), outs)


def _run(pred: Any, sides: Sequence[ClosedJaxpr], save_residuals: bool) -> list[Any]:
    # Both sides were traced without arguments, so operands and closed-over values are constants.
    inputs = {id(const): const for side in sides for const in side.consts}
    custom_vjp = all(_suits_custom_vjp(side, save_residuals) for side in sides)
    out_avals = [_join(pair) for pair in zip(*(side.out_avals for side in sides), strict=True)]
    divergent_axes = compat.varying_axes(jax.typeof(pred))
    positions = {key: i for i, key in enumerate(inputs)}

    def as_branch(side: ClosedJaxpr) -> Branch:
        check_no_collectives(side, divergent_axes)
        check_no_shared_refs(side, divergent_axes)
        needed = [positions[id(const)] for const in side.consts]
        jaxpr = compat.detached(side, side.eqns, side.jaxpr.constvars, side.jaxpr.outvars)
        run = jaxpr_as_fun(jaxpr) if custom_vjp or save_residuals else recomputing(jaxpr)

        def branch(*args: Any) -> list[Any]:
            return list(map(cast_like, run(*(args[i] for i in needed)), out_avals))

        local = localized(branch, list(inputs.values()), divergent_axes)
        return lambda *args: without_communication(lambda: local(*args), divergent_axes)()

    branches = tuple(map(as_branch, sides))
    args = [vary_input(value, divergent_axes) for value in inputs.values()]
    if custom_vjp:
        # A ref that only a backward rule uses would be a residual, and a `cond` can't return one.
        saves = save_residuals and all(isinstance(jax.typeof(x), compat.ShapedArray) for x in args)
        return run_block(Block(branches, saves, divergent_axes), pred, args)
    return switch(pred, branches, args)


def _suits_custom_vjp(side: ClosedJaxpr, save_residuals: bool) -> bool:
    """A custom VJP loses gradients that flow through refs, and the names of `vmap` axes."""
    mesh_axes = jax.sharding.get_abstract_mesh().manual_axes
    if compat.has_side_effects(side) or not compat.named_axes(side) <= {*mesh_axes}:
        return False
    return save_residuals or not any(holds(eqn, primitives.UNREPEATABLE) for eqn in side.eqns)


def _bytes_handed_on(side: ClosedJaxpr) -> int:
    inputs = set(side.jaxpr.constvars)
    return sum(nbytes(var) for var in variables(side.jaxpr.outvars) if var in inputs)


def _as_scalar_bool(pred: Any) -> jax.Array:
    try:
        array = jnp.asarray(pred)
    except (TypeError, ValueError) as error:
        raise TypeError(f"pred must be a bool or an array, got {type(pred).__name__}") from error
    if array.size != 1:
        raise ValueError(
            f"pred must have exactly one element, got shape {array.shape}. "
            "Reduce it with .any() or .all(), or choose element by element with jnp.where."
        )
    return array.reshape(()).astype(bool)


def _check_same_types(taken: Any, skipped: Any) -> None:
    def describe(tree: Any) -> dict[str, str]:
        return {
            jax.tree_util.keystr(path): f"{leaf.dtype}{list(leaf.shape)}"
            for path, leaf in jax.tree.leaves_with_path(tree)
        }

    from_body, from_otherwise = describe(taken), describe(skipped)
    for path in from_body | from_otherwise:
        if from_body.get(path) != from_otherwise.get(path):
            raise TypeError(
                f"body and otherwise must return the same types, but result{path} is "
                f"{from_body.get(path, 'missing')} from body and "
                f"{from_otherwise.get(path, 'missing')} from otherwise"
            )
    trees: list[Any] = [jax.tree.structure(taken), jax.tree.structure(skipped)]
    if trees[0] != trees[1]:
        raise TypeError(
            f"body and otherwise must return the same structure, but body returns "
            f"{trees[0]} and otherwise {trees[1]}"
        )


def _join(avals: Sequence[Any]) -> Any:
    """The type that the results of both sides can be cast to."""
    first, second = avals
    return first.update(
        weak_type=first.weak_type and second.weak_type,
        manual_axis_type=first.mat.update(varying=first.mat.varying | second.mat.varying),
    )
