"""Giving a primitive of ours the rules that JAX keeps in private tables."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from jax._src import checkify, config, core
from jax._src.interpreters import partial_eval as pe
from jax._src.state import discharge
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, primitives
from jax.interpreters import mlir
from jax.interpreters.batching import fancy_primitive_batchers
from jax.interpreters.partial_eval import dce_rules


def batching_rule(primitive: Primitive) -> Callable[..., Any]:
    return fancy_primitive_batchers[primitive]


def variant_of(base: Primitive, *own_params: str, batch: Callable[..., Any]) -> Primitive:
    """A primitive with the name and meaning of `base`. The caller adds its derivatives."""

    def inherited(rule: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **params: rule(
            *args, **{name: value for name, value in params.items() if name not in own_params}
        )

    variant: Any = Primitive(base.name)
    variant.multiple_results = base.multiple_results
    variant.def_impl(inherited(base.bind))
    variant.def_effectful_abstract_eval(inherited(base.abstract_eval))
    variant.is_high, variant.to_lojax = inherited(base.is_high), inherited(base.to_lojax)
    mlir.register_lowering(variant, mlir.lower_fun(inherited(base.bind), base.multiple_results))
    fancy_primitive_batchers[variant] = batch
    tables: list[Any] = [
        *(core.custom_typechecks, dce_rules, checkify.error_checks, discharge._discharge_rules),
        getattr(discharge, "_partial_discharge_rules", {}),
        getattr(core, "decompose_partition_rules", {}),
    ]
    for table in tables:
        if base in table:
            table[variant] = inherited(table[base])
    return variant


def open_to_checkify_and_remat(
    primitive: Primitive, body_of: Callable[[Mapping[str, Any]], ClosedJaxpr]
) -> None:
    """Has `checkify` and the derivative of `checkpoint` take an equation as a call of its body."""
    call = primitives.closed_call_p

    def check(*args: Any, **params: Any) -> Any:
        body = body_of(params)
        # Newer versions pass a context first.
        *context, error, enabled = args[: len(args) - len(body.in_avals)]
        operands = args[len(context) + 2 :]
        checkify_jaxpr: Any = checkify.checkify_jaxpr
        return checkify_jaxpr(*context, body, enabled, error, *operands)

    def split(saveable: Any, unknown: Any, instantiated: Any, eqn: JaxprEqn) -> Any:
        as_call = eqn.replace(primitive=call, params={"call_jaxpr": body_of(eqn.params)})
        return pe.partial_eval_jaxpr_custom_rules[call](saveable, unknown, instantiated, as_call)

    checkify.error_checks[primitive] = check
    pe.partial_eval_jaxpr_custom_rules[primitive] = split


def without_varying_checks() -> Any:
    return config._check_vma(False)


@dataclasses.dataclass(frozen=True)
class _Gpu(jax.sharding.AbstractDevice):
    """Triton reads its kind. Mosaic reads its capability, and without one assumes Hopper."""

    compute_capability: str = "9.0"


@contextlib.contextmanager
def kernel_context(device_kind: str | None = None, capability: str = "9.0") -> Iterator[None]:
    """No mesh and no varying axes, as a kernel sees it, and the GPU that it is for."""
    device = _Gpu(device_kind, None, "gpu", capability) if device_kind else None
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=device)
    with config._check_vma(False), jax.sharding.use_abstract_mesh(mesh):
        yield
