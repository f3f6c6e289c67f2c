import operator

import jax
import jax.numpy as jnp
import pytest
from helpers import count, matches_jit, normal
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jaxfuse
from jaxfuse.analysis.propagation import propagate
from jaxfuse.ir import Family, Form, axis_rules, control, form_of, primitives
from jaxfuse.ir.rules import Rule

# Each takes a constant, something to start from, and what steers it or what it scans.
CONSTRUCTS = {
    Form.SCAN: lambda c, x, s: lax.scan(lambda x, row: (x * c, row), x, s),
    Form.WHILE: lambda c, x, s: (lax.while_loop(lambda x: x < s[0], lambda x: x * c, x), s),
    Form.COND: lambda c, x, s: (lax.cond(s[0] > 0, lambda: x * c, lambda: x), s),
    Form.CHECKPOINT: lambda c, x, s: (jax.checkpoint(operator.mul)(x, c), s),
    Form.CALL: lambda c, x, s: (jax.jit(operator.mul)(x, c), s),
}


@pytest.mark.parametrize("form", CONSTRUCTS)
def test_one_view_tells_what_a_body_takes_and_what_depends_on_what(form):
    jaxpr = jax.make_jaxpr(CONSTRUCTS[form])(2.0, jnp.float32(1), jnp.ones(3))
    [view] = [control(eqn) for eqn in jaxpr.eqns if form_of(eqn)]
    assert view.form is form and view.carried == view.is_loop
    assert view.trips == {Form.SCAN: 3, Form.WHILE: None}.get(form, 1)
    for at, (operand, own) in enumerate(
        zip(view.inputs(view.eqn.invars), view.body.in_avals, strict=True)
    ):
        assert operand.aval.shape[view.is_stacked_input(at) :] == own.shape
    assert propagate(jaxpr, [1, 2, 4]) == [7 if view.steering else 3, 4]


def test_one_entry_teaches_a_primitive(monkeypatch):
    double_p = Primitive("double")
    double_p.def_abstract_eval(lambda x: x)
    mlir.register_lowering(double_p, mlir.lower_fun(lambda x: 2 * x, multiple_results=False))

    def tiled():
        fun, args = lambda w, x: double_p.bind(x @ w).sum(), (normal(4, 64), normal(16, 4))
        fused = matches_jit(fun, *args, passes=[jaxfuse.TileRows(2)])
        outside = [eqn.primitive for eqn in fused.trace(*args).jaxpr.eqns]
        return count(fused, *args, name="scan") > 0 and double_p not in outside

    assert not tiled()
    monkeypatch.setitem(
        primitives.RULES, "double", Rule(family=Family.ARITHMETIC, axes=axis_rules.aligned)
    )
    assert tiled()
