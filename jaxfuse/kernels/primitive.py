"""A kernel as a pure primitive that `grad`, `vmap` and `shard_map` can take.

An in-place Pallas call has no derivative, loses weak types, and under Mosaic GPU works on refs,
which are effects and may not vary over a mesh. So the call sits inside one equation, which has the
types of the equations that it replaces, and turns back into them when it is transformed,
checked, or lowered for another platform.
"""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun, set_current_trace
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxfuse import _jax
from jaxfuse.cost.work import total_flops
from jaxfuse.ir import variables
from jaxfuse.kernels.backend import Backend


@dataclasses.dataclass(frozen=True)
class _Reference:
    """The equations that a kernel stands for. They don't run, so they are not a sub-jaxpr."""

    jaxpr: ClosedJaxpr
    backend: Backend

    @property
    def flops(self) -> int:
        return total_flops(self.jaxpr)

    def __repr__(self) -> str:
        return f"<{len(self.jaxpr.eqns)} equations>"


def call(
    kernel: ClosedJaxpr, reference: ClosedJaxpr, backend: Backend, *arguments: Any
) -> Sequence[jax.Array]:
    """Runs `kernel` in place of `reference`, which computes the same."""
    return kernel_p.bind(*arguments, kernel=kernel, reference=_Reference(reference, backend))


@contextlib.contextmanager
def kernel_scope(backend: Backend) -> Iterator[None]:
    """Where kernels are traced and lowered. Triton's deprecation is nothing a user can act on."""
    with (
        _jax.kernel_context(backend.device_kind, backend.capability),
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),
    ):
        yield


def _run_eagerly(*arguments: Any, **params: Any) -> Sequence[jax.Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(kernel_p.bind, **params))(*arguments)


def _lower(
    context: mlir.LoweringRuleContext,
    *operands: Any,
    kernel: ClosedJaxpr,
    reference: _Reference,
    for_cuda: bool = False,
) -> Any:
    backend = reference.backend
    refused = context.module_context.lowering_parameters.for_export and not backend.exportable
    if not backend.interpret and (refused or not for_cuda):
        return mlir.lower_fun(jaxpr_as_fun(reference.jaxpr))(context, *operands)
    context = context.replace(avals_in=kernel.in_avals, avals_out=kernel.out_avals)
    with kernel_scope(backend):
        return mlir.lower_fun(jaxpr_as_fun(kernel))(context, *operands)


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, kernel: ClosedJaxpr, reference: _Reference
) -> Any:
    perturbed = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    derivative, moved = _jax.jvp_jaxpr(reference.jaxpr, perturbed, False)
    values = jaxpr_as_fun(derivative)(*primals, *itertools.compress(tangents, perturbed))
    return _jax.with_tangents(values, moved)


def _batch(
    arguments: Sequence[Any], dims: Sequence[Any], *, kernel: ClosedJaxpr, reference: _Reference
) -> Any:
    # A leaf that is not mapped stays so, or a `cond` on it would run both of its branches.
    inner = reference.jaxpr.jaxpr
    mapped = {var for var, dim in zip(inner.invars, dims, strict=True) if dim is not None}
    for eqn in inner.eqns:
        if not mapped.isdisjoint(variables(eqn.invars)):
            mapped.update(eqn.outvars)
    out_dims = [0 if var in mapped else None for var in inner.outvars]
    return jax.vmap(jaxpr_as_fun(reference.jaxpr), tuple(dims), out_dims)(*arguments), out_dims


def _partial_eval(trace: Any, *arguments: Any, kernel: ClosedJaxpr, reference: _Reference) -> Any:
    """Reached with tangents, as in a linear solve. Only the equations can be transposed."""
    if all(trace.to_jaxpr_tracer(argument).is_known() for argument in arguments):
        params = {"kernel": kernel, "reference": reference}
        return trace.default_process_primitive(kernel_p, arguments, params)
    with set_current_trace(trace):
        return jaxpr_as_fun(reference.jaxpr)(*arguments)


kernel_p = Primitive("elementwise_kernel")
kernel_p.multiple_results = True
kernel_p.def_impl(_run_eagerly)
kernel_p.def_abstract_eval(lambda *_, kernel, reference: reference.jaxpr.out_avals)
mlir.register_lowering(kernel_p, _lower)
mlir.register_lowering(kernel_p, functools.partial(_lower, for_cuda=True), platform="cuda")
ad.primitive_jvps[kernel_p] = _jvp
batching.primitive_batchers[kernel_p] = _batch
partial_eval.custom_partial_eval_rules[kernel_p] = _partial_eval
_jax.open_to_checkify_and_remat(kernel_p, lambda params: params["reference"].jaxpr)
