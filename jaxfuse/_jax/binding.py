"""Tracing an equation again, as it was traced at first."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import config
from jax._src import shard_map as shard_map_lib
from jax._src.interpreters import partial_eval as pe
from jax._src.lax.control_flow import conditionals
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn
from jax.sharding import AbstractMesh

from jaxfuse._jax.avals import varying_axes
from jaxfuse._jax.jaxprs import trace
from jaxfuse._jax.releases import JAX_VERSION


def bind(eqn: JaxprEqn, operands: Sequence[Any], **params: Any) -> list[Any]:
    """Applies the equation's primitive to `operands`. Call it under `context_of(eqn)`."""
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | params))
    return list(results) if eqn.primitive.multiple_results else [results]


def remat_like(eqn: JaxprEqn, fun: Callable[..., Any], operands: Sequence[Any]) -> list[Any]:
    """Calls `fun` under a `checkpoint` with the settings of this one."""
    body = trace(fun, [jax.typeof(operand) for operand in operands])
    prevent_cse = eqn.params["prevent_cse"]
    if isinstance(prevent_cse, tuple):
        prevent_cse = (False,) * len(body.consts) + prevent_cse
    opened = pe.convert_constvars_jaxpr(body.jaxpr)
    return bind(eqn, [*body.consts, *operands], jaxpr=opened, prevent_cse=prevent_cse)


def cond_like(
    eqn: JaxprEqn, branches: Sequence[Callable[..., Any]], operands: Sequence[Any]
) -> list[Any]:
    """Like `lax.switch`, but a conditional that chooses by platform still does."""
    platforms = eqn.params.get("branches_platforms")
    return conditionals._switch_internal(
        operands[0], branches, operands[1:], branches_platforms=platforms
    )


@contextlib.contextmanager
def context_of(eqn: JaxprEqn, mesh: AbstractMesh | None = None) -> Iterator[None]:
    """What is traced here carries the equation's source line, names and XLA metadata.

    It is traced under the equation's abstract mesh too, unless `mesh` gives another.
    """
    with (
        marked_like(eqn),
        eqn.ctx.manager,
        contextlib.nullcontext() if mesh is None else jax.sharding.use_abstract_mesh(mesh),
    ):
        yield


def marked_like(eqn: JaxprEqn) -> Any:
    """What is traced here has the equation's source line and names, but none of its settings."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    return source_info_util.user_context(eqn.source_info.traceback, name_stack=names)


@contextlib.contextmanager
def inside(eqn: JaxprEqn) -> Iterator[None]:
    """The context that the equation's sub-jaxprs were traced in."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(eqn.ctx.manager)
        if eqn.primitive is shard_map_lib.shard_map_p:
            mesh, axes = eqn.params["mesh"], eqn.params["newly_manual_axes"]
            manual = shard_map_lib._as_manual_mesh(mesh, axes)
            stack.enter_context(shard_map_lib._extend_axis_env(mesh, axes))
            stack.enter_context(jax.sharding.use_abstract_mesh(manual))
            stack.enter_context(config._check_vma(eqn.params["check_vma"]))
        yield


def optimization_barrier(values: Sequence[Any]) -> list[Any]:
    """`lax.optimization_barrier`, with each value's type kept.

    Before 0.12 that would make all values vary over the same axes, so there each kind gets its own.
    """
    if JAX_VERSION >= (0, 12):
        return jax.lax.optimization_barrier(list(values)) if values else []
    kinds: dict[Any, list[int]] = {}
    for index, value in enumerate(values):
        kinds.setdefault(varying_axes(jax.typeof(value)), []).append(index)
    results = list(values)
    for indices in kinds.values():
        for index, result in zip(indices, _primal_barrier(*(values[i] for i in indices))):
            results[index] = result
    return results


@jax.custom_jvp
def _primal_barrier(*values: Any) -> tuple[Any, ...]:
    """Before 0.12 a barrier turns absent tangents into zeros, and 0 * inf is NaN. These go round."""
    return jax.lax.optimization_barrier(values)


_primal_barrier.defjvp(
    lambda values, tangents: (_primal_barrier(*values), tuple(tangents)), symbolic_zeros=True
)
