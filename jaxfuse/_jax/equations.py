"""Reading equations, and changing their variables or bodies."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jax._src import config, core, effects
from jax._src import shard_map as shard_map_lib
from jax._src.sharding_impls import UnspecifiedValue
from jax._src.source_info_util import Transform, user_frames
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxprs_in_params, primitives

from jaxfuse._jax.avals import Atom, Axes, is_plain_value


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


def named_axes(eqn: JaxprEqn | ClosedJaxpr) -> Axes:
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


def solver_of(eqn: JaxprEqn) -> tuple[ClosedJaxpr, list[Atom]]:
    """All that a `custom_linear_solve` runs unless it is differentiated, and on which operands."""
    counts = eqn.params["const_lengths"]
    first = counts.matvec + counts.vecmat
    operands = [*eqn.invars[first : first + counts.solve], *eqn.invars[sum(counts) :]]
    return eqn.params["jaxprs"].solve, operands


def is_plain(eqn: JaxprEqn) -> bool:
    """Whether the equation has no XLA metadata, and works on whole values in device memory."""
    if eqn.ctx.xla_metadata or getattr(eqn.ctx, "compute_type", None):
        return False
    return all(is_plain_value(atom.aval) for atom in (*eqn.invars, *eqn.outvars))


def draws_by_position(eqn: JaxprEqn) -> bool:
    """Whether a `random_bits` is one partitionable stream, in the usual order and with no sharding."""
    plain = len(eqn.outvars) == 1 and not any(map(eqn.params.get, ("order", "out_sharding")))
    with eqn.ctx.manager:
        return plain and config.threefry_partitionable.value


def is_backward(eqn: JaxprEqn) -> bool:
    """Whether reverse-mode differentiation emitted the equation."""
    return _is_under(eqn, "transpose")


def is_differentiated(eqn: JaxprEqn) -> bool:
    """Whether the equation lies in a function that was differentiated."""
    return _is_under(eqn, "jvp")


def is_in_scope(eqn: JaxprEqn, name: str) -> bool:
    """Whether it was traced under `jax.named_scope(name)`."""
    return any(each.name == name for each in eqn.source_info.name_stack.stack)


def _is_under(eqn: JaxprEqn, transformation: str) -> bool:
    names = eqn.source_info.name_stack.stack
    return any(isinstance(each, Transform) and each.name == transformation for each in names)


def frames(traceback: Any) -> Iterator[tuple[str, int]]:
    """The file and line of each frame outside JAX, innermost first."""
    return ((f.file_name, f.start_line) for f in user_frames(traceback))
