"""What an equation does besides computing, by the table of primitives.

An equation may be skipped, repeated or tiled only if all that it holds is pure and local. Having no
effect in JAX's sense proves neither: `ppermute` and `pure_callback` declare none.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfuse import _jax
from jaxfuse._jax import AxisName
from jaxfuse._jax.casts import zeros
from jaxfuse.ir import Kind, bodies, inline_calls, primitives, rule_for

# With these, a key gives the same bits whether or not a `vmap` batches it.
_ROW_BY_ROW_GENERATORS = frozenset({"philox2x32", "philox4x32", "threefry2x32", "threefry4x32"})
_HAVE_RULES = primitives.CUSTOM_DERIVATIVES | primitives.CUSTOM_VJPS


def kind(eqn: JaxprEqn) -> Kind:
    """The kind of the equation itself, whatever it holds."""
    if eqn.primitive.name == "call_hi_primitive" and _expansion(eqn) is not None:
        return Kind.PURE
    found = rule_for(eqn).kind
    holds_nothing = found is Kind.PURE and eqn.effects and not _jax.held_jaxprs(eqn)
    return Kind.EFFECT if holds_nothing and _jax.has_side_effects(eqn) else found


def contents(eqn: JaxprEqn, rules: bool = False) -> Iterator[JaxprEqn]:
    """The equation and all inside it. With `rules`, also what its custom derivatives would run."""
    # A rule may call its own function, so each is followed once on a path.
    pending: list[tuple[JaxprEqn, frozenset[Any]]] = [(eqn, frozenset())]
    while pending:
        each, followed = pending.pop()
        yield each
        inner = [(jaxpr, followed) for jaxpr in _jax.held_jaxprs(each)]
        if each.primitive.name == "call_hi_primitive":
            inner += [(jaxpr, followed) for jaxpr in filter(None, [_expansion(each)])]
        if rules and each.primitive.name in _HAVE_RULES:
            function = _jax.function_called(each)
            if function not in followed and (rule := rule_of(each)):
                inner.append((rule, followed | {function}))
        pending += [(e, seen) for jaxpr, seen in inner for e in jaxpr.eqns]


def first_of(eqn: JaxprEqn, *kinds: Kind, rules: bool = False) -> JaxprEqn | None:
    return next((each for each in contents(eqn, rules) if kind(each) in kinds), None)


def impurity(eqn: JaxprEqn, rules: bool = False) -> JaxprEqn | None:
    """An equation inside that isn't known to be pure. Collectives are pure."""
    return first_of(eqn, Kind.EFFECT, Kind.FOREIGN, Kind.UNKNOWN, rules=rules)


def is_pure_and_local(eqn: JaxprEqn, rules: bool = False) -> bool:
    return all(kind(each) is Kind.PURE for each in contents(eqn, rules))


def unordered_effect(jaxpr: ClosedJaxpr) -> JaxprEqn | None:
    """An equation whose custom rule has an effect that nothing orders against another in the jaxpr."""
    effectful = [eqn for eqn in jaxpr.eqns if first_of(eqn, Kind.EFFECT, rules=True)]
    hidden = (eqn for eqn in effectful if not _jax.has_side_effects(eqn))
    if len(effectful) > 1 and (found := next(hidden, None)):
        return found
    inner = (unordered_effect(body) for eqn in effectful for body in bodies(eqn))
    return next(filter(None, inner), None)


def collectives(eqn: JaxprEqn, rules: bool = False) -> list[JaxprEqn]:
    return [each for each in contents(eqn, rules) if kind(each) is Kind.COLLECTIVE]


def axes_of(eqn: JaxprEqn) -> tuple[AxisName, ...]:
    """The axes that a collective or an `axis_index` names."""
    axes = eqn.params.get("axes", eqn.params.get("axis_name", ()))
    return tuple(axes) if isinstance(axes, tuple | list) else (axes,)


def is_key(atom: _jax.Atom) -> bool:
    dtype = getattr(atom.aval, "dtype", None)
    return dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def has_checked_key(eqn: JaxprEqn) -> bool:
    """Whether `jax_debug_key_reuse` would take a second run for a key that is used twice."""
    return jax.config.jax_debug_key_reuse and any(map(is_key, (*eqn.invars, *eqn.outvars)))


def may_run_in_each_tile(eqn: JaxprEqn) -> bool:
    """A kernel may if its grid has an axis to cut, since each program then still runs once."""
    if kind(eqn) is Kind.FOREIGN and (axes := rule_for(eqn).axes):
        return any(axes(eqn))
    return is_pure_and_local(eqn) and not has_checked_key(eqn)


def depends_on_batching(eqn: JaxprEqn, rules: bool = False) -> bool:
    """Whether a `vmap` gets other values from it if it batches operands that the rows share.

    An `rbg` key that is batched draws for all rows from the first one.
    """

    def depends(each: JaxprEqn) -> bool:
        if each.primitive.name not in primitives.DRAWS:
            return each.primitive.name == "custom_vmap_call"
        keys = [_jax.generator_of(atom.aval) for atom in each.invars if is_key(atom)]
        return not _ROW_BY_ROW_GENERATORS.issuperset(keys or [each.primitive.name])

    return any(map(depends, contents(eqn, rules)))


def why_opaque(eqn: JaxprEqn) -> str | None:
    """For a report: the primitive in the equation of which nothing is known, if there is one."""
    if unknown := first_of(eqn, Kind.UNKNOWN):
        return f"jaxfuse doesn't know the primitive {unknown.primitive.name}"
    if foreign := first_of(eqn, Kind.FOREIGN):
        return f"{foreign.primitive.name} runs code that jaxfuse can't read"
    return None


def as_function_of_primals(
    eqn: JaxprEqn, args: Sequence[Any]
) -> tuple[Callable[..., Any], list[Any]]:
    """A custom derivative as a function of those operands that its rule differentiates, and those."""
    own = range(eqn.params.get("num_consts", 0), len(args))
    varied = [at for at in own if _jax.has_tangent(eqn.invars[at].aval)]

    def call(*values: Any) -> list[Any]:
        given = dict(zip(varied, values))
        return _jax.bind(eqn, [given.get(at, arg) for at, arg in enumerate(args)])

    return call, [args[at] for at in varied]


def _traced_once(
    trace: Callable[[JaxprEqn], ClosedJaxpr],
) -> Callable[[JaxprEqn], ClosedJaxpr | None]:
    """Gives `None` if tracing fails: rules are the user's code, and some are meant to raise."""
    key = f"_jaxfuse{trace.__name__}"

    def traced(eqn: JaxprEqn) -> ClosedJaxpr | None:
        # The result refers to the rules, so a cache anywhere else would keep them alive.
        if key not in (cache := vars(_jax.rules_of(eqn))):
            cache[key] = None
            quietly = warnings.catch_warnings(action="ignore")
            with contextlib.suppress(Exception), quietly, _jax.context_of(eqn):
                cache[key] = trace(eqn)
        return cache[key]

    return traced


@_traced_once
def _expansion(eqn: JaxprEqn) -> ClosedJaxpr:
    call = _jax.trace(lambda *args: _jax.bind(eqn, args), [x.aval for x in eqn.invars])
    return _jax.without_hijax(call)


@_traced_once
def rule_of(eqn: JaxprEqn) -> ClosedJaxpr:
    """What a derivative of the equation runs: a custom JVP, or both parts of any other rule."""

    def differentiated(*args: Any) -> list[Any]:
        call, primals = as_function_of_primals(eqn, args)
        if eqn.primitive.name == "custom_jvp_call":
            tangents = [zeros(jax.typeof(each).to_tangent_aval()) for each in primals]
            return jax.tree.leaves(jax.jvp(call, primals, tangents))
        results, pull_back = jax.vjp(call, *primals)
        return jax.tree.leaves(pull_back([_jax.zero_cotangent(each) for each in results]))

    return inline_calls(_jax.trace(differentiated, [atom.aval for atom in eqn.invars]))
