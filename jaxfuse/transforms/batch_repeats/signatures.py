"""When two equations do the same to their operands, and whether they may do it as a batch."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jaxfuse import _jax
from jaxfuse.analysis import purity
from jaxfuse.analysis.dimensions import can_cut
from jaxfuse.ir import Family, Form, form_of, holds, is_array, rule_for, with_nested

# A batch of factorizations may take another algorithm, and so give other signs or another basis.
_UNBATCHED = Family.FACTORIZATION, Family.DRAW, Family.KEY, Family.OTHER
# JAX can't batch these over their initial values, or along every axis.
_ONLY_ALONE = frozenset({"reduce", "reduce_window", "select_and_scatter"})
_ONLY_ALONE |= {"approx_top_k", "ragged_dot_general", "scaled_dot"}


def can_batch(eqn: JaxprEqn, nested: bool) -> bool:
    def allowed(each: JaxprEqn) -> bool:
        rule = rule_for(each)
        if rule.form is Form.CUSTOM_DERIVATIVE:  # Equal functions may have different rules.
            return not nested
        if rule.form is Form.COND and each is not eqn:  # Both sides may run, and one may not end.
            is_split = any(
                any(v.aval.sharding.spec.partitions) for v in each.outvars if is_array(v)
            )
            return not holds(each, {"while"}) and not is_split  # Their select would have no type.
        if rule.form is Form.WHILE:  # A lane that is done runs on, and then may not end either.
            return sum(form_of(own) is Form.WHILE for own in with_nested(each)) == 1
        if each.primitive.name in _ONLY_ALONE:
            return False
        return rule.form is not Form.SHARD_MAP and bool(rule.form or rule.family not in _UNBATCHED)

    arrays = eqn.outvars and all(map(is_array, (*eqn.invars, *eqn.outvars)))
    inside = with_nested(eqn)
    plain = not eqn.effects and all(map(_jax.is_plain, inside)) and can_cut(eqn)
    return bool(arrays) and plain and all(map(allowed, inside)) and purity.is_pure_and_local(eqn)


class Signatures:
    """Small numbers that are equal for equal equations."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._of_jaxpr: dict[Jaxpr, int] = {}

    def of(self, eqn: JaxprEqn) -> int:
        params = eqn.params
        if form_of(eqn) is Form.CUSTOM_DERIVATIVE:
            params = {"call_jaxpr": params["call_jaxpr"]}
        settings = tuple((name, self._param(params[name])) for name in sorted(params))
        avals = tuple(atom.aval for atom in (*eqn.invars, *eqn.outvars))
        return self._number((eqn.primitive, settings, avals))

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _param(self, value: Any) -> Any:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            closed = _jax.close(value)
            return self._jaxpr(closed.jaxpr), tuple(map(id, closed.consts))
        if type(value) in (tuple, list):
            return tuple(map(self._param, value))
        try:
            hash(value)
        except TypeError:
            return id(value)
        return type(value), value

    def _jaxpr(self, jaxpr: Jaxpr) -> int:
        if jaxpr not in self._of_jaxpr:
            made = (var for eqn in jaxpr.eqns for var in eqn.outvars)
            places = {var: at for at, var in enumerate([*jaxpr.constvars, *jaxpr.invars, *made])}
            names = lambda atoms: tuple(
                key_of(x) if isinstance(x, Literal) else places[x] for x in atoms
            )
            eqns = tuple((self.of(eqn), names(eqn.invars)) for eqn in jaxpr.eqns)
            self._of_jaxpr[jaxpr] = self._number((len(jaxpr.invars), eqns, names(jaxpr.outvars)))
        return self._of_jaxpr[jaxpr]


def key_of(atom: _jax.Atom) -> Hashable:
    """Equal for the same variable, and for literals with the same bits."""
    return (atom.aval, np.asarray(atom.val).tobytes()) if isinstance(atom, Literal) else atom
