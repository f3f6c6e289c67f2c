"""The public function: checks its arguments, and chooses how the two sides can safely run."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from jaxfuse.conditional.agreement import check_divergence, run_together, unproved_axes
from jaxfuse.conditional.sides import run_sides, zeros_like
from jaxfuse.ir import nbytes, variables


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

    Notes:
        Effects in the body happen once, and only if it is taken. Blocks nest, and give what `lax.cond` gives
        under `grad`, `jvp`, `vmap`, `scan`, `checkpoint`, `shard_map`, `checkify` and `export`. Custom rules
        in the body are traced with it, even if no gradient is taken.

        With a batched predicate both sides run on every row, and the side not taken gives no NaN gradient.
        The backward pass makes a gradient of the weights for each row before it sums them. If the body holds
        a custom VJP, the forward pass copies the weights too.

        A predicate may differ between the devices of a `shard_map`. A body may communicate if the mesh has
        axes that aren't manual, or if it holds a collective, or a custom VJP of a shared value that isn't
        provably linear. Such a body:

        - is skipped as usual if the predicate is typed not to vary, in a checked `shard_map` of one axis;
        - raises `ValueError` if the predicate is typed to vary over the axis of a collective in it, or if it
          uses a shared ref of floats;
        - otherwise runs on all devices if any takes it, for one `pmax`. Its gradient is then that of
          `jnp.where`, so a NaN can leak. An effect and a collective in one loop or call raise there.

        A body with effects, callbacks, kernels or unknown primitives is a plain `lax.cond`, and is never
        recomputed. With a batched predicate it copies weights and keys for each row, and JAX refuses refs.

        A block in a loop in a checked `shard_map`, under `vmap(..., spmd_axis_name=...)`, can raise about
        varying axes if its predicate isn't batched. Pass `check_vma=False`.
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
        skipped = zeros_like(taken)
    else:
        skipped, other_shapes = jax.make_jaxpr(lambda: otherwise(*operands), return_shape=True)()
        _check_same_types(shapes, other_shapes)
    sides = skipped, taken
    # XLA may copy what a branch hands on unchanged, unless that is branch 0.
    if _bytes_handed_on(taken) > _bytes_handed_on(skipped):
        pred, sides = ~pred, (taken, skipped)
    for side in sides:
        check_divergence(pred, side)
    run = run_together if any(unproved_axes(pred, side) for side in sides) else run_sides
    outs = run(pred, sides, recomputes=residuals == "recompute")
    return jax.tree.unflatten(jax.tree.structure(shapes), outs)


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
