"""Copying equations from one jaxpr into another, and flattening nested calls that way."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.ir.primitives import HIGHER_ORDER
from jaxfuse.ir.source import is_library_function


def map_bodies(
    jaxpr: ClosedJaxpr, change: Callable[[ClosedJaxpr, JaxprEqn], ClosedJaxpr]
) -> ClosedJaxpr:
    """Applies `change` to the sub-jaxprs one level down. Returns `jaxpr` if none changed."""

    def change_eqn(eqn: JaxprEqn) -> JaxprEqn:
        params = {name: _changed(value, eqn, change) for name, value in eqn.params.items()}
        unchanged = _identical(list(params.values()), list(eqn.params.values()))
        return eqn if unchanged else _jax.with_bodies(eqn, params)

    eqns = [change_eqn(eqn) if eqn.primitive.name in HIGHER_ORDER else eqn for eqn in jaxpr.eqns]
    return jaxpr if _identical(eqns, jaxpr.eqns) else _jax.rebuild(jaxpr, eqns)


def _changed(
    param: Any, eqn: JaxprEqn, change: Callable[[ClosedJaxpr, JaxprEqn], ClosedJaxpr]
) -> Any:
    if type(param) is tuple:
        changed = tuple(_changed(item, eqn, change) for item in param)
        return param if _identical(changed, param) else changed
    if not isinstance(param, Jaxpr | ClosedJaxpr):
        return param
    body = _jax.close(param)
    new_body = change(body, eqn)
    return param if new_body is body else _jax.closed_like(new_body, param)


def _identical(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return all(a is b for a, b in zip(first, second))


def inline_calls(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Flattens nested `jit`s at every depth. One that states shardings or layouts stays."""
    if any(_jax.inlinable_body(eqn) is not None for eqn in jaxpr.eqns):
        eqns: list[JaxprEqn] = []
        inner = jaxpr.jaxpr
        same: dict[Var, Atom] = {var: var for var in (*inner.constvars, *inner.invars)}
        outvars = _copy_eqns(jaxpr, same, eqns, caller=None)
        jaxpr = _jax.rebuild(jaxpr, eqns, outvars)
    return map_bodies(jaxpr, lambda body, _: inline_calls(body))


def copy_into(
    eqns: list[JaxprEqn],
    jaxpr: ClosedJaxpr,
    operands: Sequence[Atom],
    caller: JaxprEqn | None = None,
) -> list[Atom]:
    """Appends the equations of `jaxpr` applied to `operands`, and returns its results."""
    renamed: dict[Var, Atom] = dict(zip(jaxpr.jaxpr.invars, operands, strict=True))
    if jaxpr.consts:
        constants = [Var(var.aval) for var in jaxpr.jaxpr.constvars]
        eqns.append(_jax.constants_eqn(jaxpr, constants))
        renamed.update(zip(jaxpr.jaxpr.constvars, constants))
    return _copy_eqns(jaxpr, renamed, eqns, caller)


def _copy_eqns(
    jaxpr: ClosedJaxpr, renamed: dict[Var, Atom], eqns: list[JaxprEqn], caller: JaxprEqn | None
) -> list[Atom]:
    def read(atoms: Sequence[Atom]) -> list[Atom]:
        return [renamed[atom] if isinstance(atom, Var) else atom for atom in atoms]

    # A library's function is traced once for all its callers, so only the call has the user's line.
    at_caller = caller is not None and is_library_function(jaxpr)
    for eqn in jaxpr.eqns:
        source = eqn.source_info
        if caller is not None:
            source = source.replace(
                name_stack=caller.source_info.name_stack + source.name_stack,
                traceback=caller.source_info.traceback if at_caller else source.traceback,
            )
        results: Sequence[Atom]
        if (body := _jax.inlinable_body(eqn)) is not None:
            if name := eqn.params.get("name"):
                source = source.replace(name_stack=source.name_stack.extend(f"jit({name})"))
            results = copy_into(eqns, body, read(eqn.invars), eqn.replace(source_info=source))
        else:
            results = fresh = [Var(var.aval) for var in eqn.outvars]
            eqns.append(_jax.with_variables(eqn, read(eqn.invars), fresh, source_info=source))
        renamed.update(zip(eqn.outvars, results))
    return read(jaxpr.jaxpr.outvars)
