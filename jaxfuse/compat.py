"""Everything that JAX keeps private or moves between versions.

No other module imports `jax._src` or looks at a version, but for `dispatch.private`.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax._src import checkify, config, core, effects
from jax._src import shard_map as shard_map_lib
from jax._src.interpreters import ad, batching
from jax._src.interpreters import partial_eval as pe
from jax._src.lax.control_flow import conditionals
from jax._src.sharding_impls import UnspecifiedValue
from jax._src.source_info_util import Transform, user_frames
from jax._src.state import discharge
from jax._src.state.types import ReadEffect
from jax._src.util import weakref_lru_cache
from jax.extend import source_info_util
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    Var,
    check_jaxpr,
    jaxprs_in_params,
    mapped_aval,
    new_jaxpr_eqn,
    no_effects,
    primitives,
)
from jax.interpreters import mlir
from jax.interpreters.ad import zeros_like_aval
from jax.interpreters.batching import fancy_primitive_batchers
from jax.interpreters.partial_eval import dce_jaxpr, dce_rules
from jax.sharding import Sharding

JAX_VERSION: tuple[int, ...] = jax.__version_info__

Atom: TypeAlias = Var | Literal
ShapedArray: Any = jax.core.ShapedArray
physical_aval = core.physical_aval
jvp_jaxpr = ad.jvp_jaxpr
# `batch_jaxpr` itself, and so `lax.cond`, loses the axes of an `spmd_axis_name`.
batch_jaxpr = batching.batch_jaxpr2
move_rows = batching.matchaxis
without_hijax = pe.lower_jaxpr2
cache_by_jaxpr = weakref_lru_cache

# XLA:CPU once dropped `optimization_barrier` before fusion, and then copies what a loop updates.
CPU_KEEPS_BARRIERS = JAX_VERSION >= (0, 12)
# Before this, a Mosaic GPU kernel can't update its operands in place.
HAS_MOSAIC_GPU = JAX_VERSION >= (0, 11, 2)
HAS_TRITON = JAX_VERSION < (0, 12, 2)

# Jaxprs. From 0.11 on, `ClosedJaxpr` and `Jaxpr` are one class.


def close(jaxpr: Jaxpr | ClosedJaxpr) -> ClosedJaxpr:
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def closed_like(jaxpr: ClosedJaxpr, original: Jaxpr | ClosedJaxpr) -> Jaxpr | ClosedJaxpr:
    """`jaxpr` as the class that a primitive held `original` in."""
    return jaxpr if isinstance(original, ClosedJaxpr) else jaxpr.jaxpr


def rebuild(
    jaxpr: ClosedJaxpr,
    eqns: Sequence[JaxprEqn],
    outvars: Sequence[Atom] | None = None,
    invars: Sequence[Var] | None = None,
) -> ClosedJaxpr:
    """`jaxpr` with other equations, and the effects that follow from them."""
    inner = jaxpr.jaxpr
    invars = list(inner.invars if invars is None else invars)
    outvars = list(inner.outvars if outvars is None else outvars)
    names = inner.debug_info
    if (len(invars), len(outvars)) != (len(inner.invars), len(inner.outvars)):
        names = names.with_unknown_names()
    rebuilt = inner.replace(
        invars=invars,
        outvars=outvars,
        eqns=list(eqns),
        effects=pe.make_jaxpr_effects(inner.constvars, invars, outvars, eqns),
        debug_info=names,
    )
    return ClosedJaxpr(rebuilt, jaxpr.consts)


def detached(
    parent: ClosedJaxpr, eqns: Sequence[JaxprEqn], invars: Sequence[Var], outvars: Sequence[Atom]
) -> ClosedJaxpr:
    """Some equations of `parent` as a jaxpr of their own, with no constants."""
    found = pe.make_jaxpr_effects([], invars, outvars, eqns)
    names = parent.jaxpr.debug_info.with_unknown_names()
    return close(Jaxpr([], invars, outvars, eqns, found, names, parent.jaxpr.is_high))


def without_dead_code(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Drops unused work, in sub-jaxprs too. The inputs and outputs stay."""
    pruned, _ = dce_jaxpr(jaxpr.jaxpr, [True] * len(jaxpr.jaxpr.outvars), instantiate=True)
    return jaxpr if pruned is jaxpr.jaxpr else ClosedJaxpr(pruned, jaxpr.consts)


def check_types(jaxpr: ClosedJaxpr) -> None:
    check_jaxpr(jaxpr.jaxpr)


def same_type(first: Any, second: Any) -> bool:
    """Whether two abstract values are equal but for their weak types."""
    return core.typematch(first, second)


def trace(fun: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> ClosedJaxpr:
    """The jaxpr of a function from flat arguments to a flat list."""
    with jax.disable_jit(False), source_info_util.reset_name_stack():
        return jax.make_jaxpr(lambda *args: list(fun(*args)))(*avals)


def varying_axes(aval: Any) -> frozenset[Any]:
    """The `shard_map` axes over which a value's type says that it varies."""
    return frozenset(aval.mat.varying)


def checks_varying_axes() -> bool:
    """Whether the innermost `shard_map` around the caller has `check_vma=True`."""
    return config._check_vma.value


def bound_axes() -> frozenset[Any]:
    """The axes that a collective can name here: those of `shard_map`s and of named `vmap`s."""
    names = frozenset(core.get_axis_env().axis_sizes) - {core.no_axis_name}
    return names.union(jax.sharding.get_abstract_mesh().manual_axes)


def has_tangent(aval: Any) -> bool:
    """Floats have one, and so have integers of a quantized type."""
    return isinstance(aval, ShapedArray) and aval.to_tangent_aval().dtype != jax.dtypes.float0


def zero_cotangent(value: Any) -> Any:
    return zeros_like_aval(jax.typeof(value).to_ct_aval())


def generator_of(key_aval: Any) -> str:
    return key_aval.dtype._impl.name


def row_type(aval: Any, axis: Any) -> Any:
    """The type of one row of a value whose first dimension the `vmap` of this `axis` maps."""
    row = mapped_aval(axis.size, 0, aval)
    varying = row.mat.varying - {*(axis.spmd_name or ())}
    return row.update(manual_axis_type=row.mat.update(varying=varying))


# Primitives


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


# Equations


def held_jaxprs(eqn: JaxprEqn) -> list[Jaxpr]:
    """Every jaxpr among the parameters, also those that are no ordinary programs."""
    return list(jaxprs_in_params(eqn.params))


def rules_of(eqn: JaxprEqn) -> Any:
    """The object that holds the rules of a custom derivative, or of a hijax primitive."""
    params = eqn.params
    return params.get("_prim") or (params.get("jvp_jaxpr_fun") or params["fwd_jaxpr_thunk"]).f


def function_called(eqn: JaxprEqn) -> Any:
    """What tells the function of a custom derivative, or a hijax primitive, from others."""
    holder = eqn.params.get("_prim")
    body = getattr(holder, "traced", None) if holder else eqn.params["call_jaxpr"]
    return body.jaxpr.debug_info.func_src_info if body else type(holder)


def has_side_effects(eqn: JaxprEqn | ClosedJaxpr) -> bool:
    """Callbacks, prints and uses of refs count. Naming a mesh axis doesn't."""
    return any(not isinstance(effect, core.NamedAxisEffect) for effect in eqn.effects)


def visible_effects(jaxpr: ClosedJaxpr) -> set[Any]:
    """The effects that a caller can observe: callbacks, prints, and writes to its refs."""
    hidden = (core.NamedAxisEffect, core.InternalMutableArrayEffect, ReadEffect)
    return {e for e in core.positional_effects(jaxpr) if not isinstance(e, hidden)}


def named_axes(eqn: JaxprEqn | ClosedJaxpr) -> frozenset[Any]:
    """The mapped axes that collectives and `axis_index` name here, at any depth."""
    return frozenset(e.name for e in eqn.effects if isinstance(e, core.NamedAxisEffect))


def with_variables(
    eqn: JaxprEqn, invars: Sequence[Atom], outvars: Sequence[Var] | None = None, **changes: Any
) -> JaxprEqn:
    """`eqn` on other variables. An effect on a ref follows the ref."""
    if eqn.effects:
        renamed = {old: new for old, new in zip(eqn.invars, invars) if isinstance(old, Var)}
        changes["effects"] = {
            e.replace(renamed.get(e.input, e.input))
            if isinstance(e, effects.JaxprInputEffect)
            else e
            for e in eqn.effects
        }
    outvars = eqn.outvars if outvars is None else outvars
    return eqn.replace(invars=list(invars), outvars=list(outvars), **changes)


def with_bodies(eqn: JaxprEqn, params: Mapping[str, Any]) -> JaxprEqn:
    """`eqn` with rewritten sub-jaxprs in `params`, and the effects that they now have."""

    def free_effects(params: Mapping[str, Any]) -> set[Any]:
        found = {e for body in jaxprs_in_params(params) for e in body.effects}
        found = {e for e in found if not isinstance(e, effects.JaxprInputEffect)}
        if eqn.primitive is shard_map_lib.shard_map_p:
            return set(core.filter_named_axis_effects(found, params["mesh"].axis_names))
        return found

    before, after = free_effects(eqn.params), free_effects(params)
    return eqn.replace(params=dict(params), effects=(set(eqn.effects) - before) | after)


def constants_eqn(jaxpr: ClosedJaxpr, outvars: Sequence[Var]) -> JaxprEqn:
    """An equation that yields the constants of `jaxpr`, for bodies that can hold none."""
    holder = rebuild(jaxpr, [], outvars=jaxpr.jaxpr.constvars, invars=[])
    params = {"call_jaxpr": holder}
    return new_jaxpr_eqn([], list(outvars), primitives.closed_call_p, params, no_effects)


def inlinable_body(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The body of a call that means no more than its equations do."""
    params = eqn.params
    if eqn.primitive is primitives.jit_p:
        stated = [*params["in_shardings"], *params["out_shardings"]]
        plain = (
            all(isinstance(sharding, UnspecifiedValue) for sharding in stated)
            and all(layout is None for layout in (*params["in_layouts"], *params["out_layouts"]))
            and not getattr(params["inline"], "name", "").startswith("XLA")
        )
        body = params["jaxpr"]
    elif eqn.primitive is primitives.closed_call_p:
        body = params["call_jaxpr"]
        plain = len(params) == 1 and bool(eqn.invars or body.eqns)
    else:
        return None
    return body if plain and not eqn.ctx.xla_metadata else None


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a `scan`'s operands are constants, and how many are carried."""
    if "ft_in" not in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].update(eqn.invars).unpack()
    return len(list(consts)), len(list(carry))


def bind(eqn: JaxprEqn, operands: Sequence[Any], **params: Any) -> list[Any]:
    """Applies the equation's primitive to `operands`. Call it under `context_of(eqn)`."""
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | params))
    return list(results) if eqn.primitive.multiple_results else [results]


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
def context_of(eqn: JaxprEqn, mesh: Any = None) -> Iterator[None]:
    """What is traced here carries the equation's source line, names and XLA metadata.

    It is traced under the equation's abstract mesh too, unless `mesh` gives another.
    """
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
        contextlib.nullcontext() if mesh is None else jax.sharding.use_abstract_mesh(mesh),
    ):
        yield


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


def distributed_store() -> Any:
    """The key-value store of `jax.distributed`, or `None` if that is not running."""
    from jax._src import distributed

    return distributed.global_state.client


def is_plain(eqn: JaxprEqn) -> bool:
    """Whether the equation has no XLA metadata, and works on whole values in device memory."""
    if eqn.ctx.xla_metadata or getattr(eqn.ctx, "compute_type", None):
        return False
    return all(is_plain_value(atom.aval) for atom in (*eqn.invars, *eqn.outvars))


def is_plain_value(aval: Any) -> bool:
    """Whether this is a whole array in device memory, with no reduction pending."""
    return (
        isinstance(aval, ShapedArray)
        and aval.memory_space == core.MemorySpace.Device
        and not defers_reduction(aval)
    )


def defers_reduction(aval: Any) -> bool:
    """Whether an array's type is `unreduced` or `reduced`."""
    return any(each.unreduced or each.reduced for each in (aval.sharding.spec, aval.mat))


def memory_space(aval: Any, sharding: Sharding | None) -> Any:
    """Where a value lives: as its sharding says, if it has one, else as its type does."""
    kind = sharding and sharding.memory_kind
    return core.mem_kind_to_space(kind) if kind else aval.memory_space


def is_backward(eqn: JaxprEqn) -> bool:
    """Whether reverse-mode differentiation emitted the equation."""
    return any(
        isinstance(entry, Transform) and entry.name == "transpose"
        for entry in eqn.source_info.name_stack.stack
    )


def frames(traceback: Any) -> Iterator[tuple[str, int]]:
    """The file and line of each frame outside JAX, innermost first."""
    return ((f.file_name, f.start_line) for f in user_frames(traceback))


# Calls


def is_nested() -> bool:
    """Whether a transformation is tracing the caller."""
    return not core.trace_state_clean()


def is_staged() -> bool:
    """Whether the caller is being traced into a jaxpr, as under an outer `jit`."""
    return core.unsafe_am_i_under_a_jit()


def is_shared_donation(error: Exception) -> bool:
    """Whether the runtime refused a call because a donated buffer was passed twice."""
    wordings = ("donate the same buffer twice", "previously donated", "used by the same call")
    return any(wording in str(error) for wording in wordings)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the compiler or the runtime refused a program for its size."""
    said = str(error).lower() if isinstance(error, jax.errors.JaxRuntimeError) else ""
    return isinstance(error, MemoryError) or "resource_exhausted" in said or "out of memory" in said


def closed_over(jaxpr: ClosedJaxpr) -> list[jax.Array]:
    """The arrays that a traced function closes over. From 0.12 on they are passed as arguments."""
    hoisted = [value for value, _ in core.jaxpr_const_args(jaxpr.jaxpr)]
    return [value for value in (*jaxpr.consts, *hoisted) if isinstance(value, jax.Array)]


def key_buffer(keys: Any) -> jax.Array:
    """The array that holds PRNG keys. `jax.random.key_data` may copy it."""
    return keys._base_array
