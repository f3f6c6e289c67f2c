"""What the analysis of zeros says is what the primitives do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, matches_jit, messages, normal
from jax import P, lax

import jaxfuse
from jaxfuse.analysis import zeros
from jaxfuse.analysis.zeros import Zeros
from jaxfuse.ir import Graph, inline_calls, primitives

X, ZERO, AT = normal(4, 4), jnp.zeros((4, 4)), jnp.array([1, 7])
BAD = X.at[0].set(jnp.array([jnp.inf, jnp.nan, 0, -jnp.inf]))


def graph_of(fun, *args):
    return Graph(inline_calls(jax.make_jaxpr(fun)(*args)))


def names(graph, indices):
    return sorted(graph.eqns[index].primitive.name for index in indices)


@pytest.mark.parametrize(
    "fun, args, expected",
    [
        (lax.add, (ZERO, ZERO), Zeros.LINEAR),
        (lax.add, (ZERO, X), None),
        (lax.mul, (ZERO, ZERO), Zeros.LINEAR),
        (lax.mul, (BAD, ZERO), Zeros.OR_NAN),
        (lax.dot, (ZERO, BAD), Zeros.OR_NAN),
        (lax.div, (ZERO, BAD), Zeros.OR_NAN),
        (lax.div, (ZERO, ZERO), None),
        (lax.div, (X, ZERO), None),
        (lax.select, (X > 0, ZERO, ZERO), Zeros.LINEAR),
        (lax.select, (X > 0, ZERO, X), None),
        (lax.sqrt, (ZERO,), Zeros.KEPT),
        (lax.sqrt, (X,), None),
        (lax.exp, (ZERO,), None),
        (lambda x: x**3, (ZERO,), Zeros.KEPT),
        (lambda x: lax.integer_pow(x, -1), (ZERO,), None),
        (lambda x: x.at[AT].get(mode="clip"), (ZERO,), Zeros.LINEAR),
        (lambda x: x.at[AT].get(mode="fill", fill_value=0), (ZERO,), Zeros.LINEAR),
        (lambda x: x.at[AT].get(mode="fill"), (ZERO,), None),
    ],
)
def test_what_an_equation_makes_of_zeros(fun, args, expected):
    graph = graph_of(fun, *args)
    given = {var for var, arg in zip(graph.invars, args) if arg is ZERO}
    eqn = graph.eqns[-1]
    assert zeros.zeros_through(eqn, [atom in given for atom in eqn.invars]) is expected
    result = np.asarray(fun(*args))
    assert (not result.any()) == (expected in (Zeros.LINEAR, Zeros.KEPT))
    assert expected is not Zeros.OR_NAN or ((result == 0) | np.isnan(result)).all()


def test_every_plain_function_that_the_table_says_keeps_zero_does():
    kept = {name for name, rule in primitives.RULES.items() if rule.keeps_zero and not rule.linear}
    assert not any(getattr(lax, name)(ZERO).any() for name in kept - {"integer_pow"})


@pytest.mark.parametrize(
    "fun, expected",
    [
        (lambda x: jax.checkpoint(lambda x: (x @ X).sum())(x), True),
        (lambda x: x.at[AT].set(0.0), True),
        (lambda x: x.at[AT].apply(jnp.exp), False),
        (lambda x: x / X, False),
        (jnp.sqrt, False),
        (jax.nn.relu, False),
    ],
    ids=["product", "set", "apply", "quotient", "root", "custom derivative"],
)
def test_only_linear_work_folds_an_assumed_zero(fun, expected):
    assert zeros.returns_zeros(graph_of(fun, X).jaxpr, [True], [True]) == expected


def test_a_plain_zero_discards_no_factor():
    assert not zeros.returns_zeros(graph_of(lambda x: x * BAD, X).jaxpr, [True], [False])


@pytest.mark.parametrize(
    "make, is_zero, is_nonzero",
    [
        (lambda: jnp.sqrt(-jnp.zeros(4)) ** 2, True, False),
        (lambda: jnp.zeros(4) * BAD[0], False, False),
        (lambda: jnp.exp(jnp.zeros(4)), False, False),
        (lambda: jnp.full(4, 0.4).astype(jnp.int32), True, False),
        (lambda: jnp.full(4, 256.0).astype(jnp.uint8), False, False),
        (lambda: jnp.full(4, 1e-40), False, False),
        (lambda: jnp.full(4, 2.0), False, True),
    ],
    ids=["kept", "product", "exp", "truncated", "saturated", "subnormal", "two"],
)
def test_values_that_hold_one_number(make, is_zero, is_nonzero):
    graph = graph_of(make)
    [result] = graph.outvars
    assert (zeros.is_zero(graph, result), zeros.is_nonzero(graph, result)) == (is_zero, is_nonzero)


def test_the_work_that_a_false_predicate_leaves_unread():
    def fun(flag, x):
        shared = jnp.sin(x)
        return lax.select(flag, jnp.tanh(jnp.exp(shared) @ x), x), jnp.cos(shared)

    graph = graph_of(fun, True, X)
    (folds, _), _ = zeros.if_false_and_true(graph, graph.invars[:1], {}, lambda index: True)
    unread = zeros.Unread(graph, folds, lambda index: True)
    assert names(graph, unread.dropped) == ["dot_general", "exp", "tanh"]
    [held] = unread.held
    assert names(graph, [held, *unread.readers(held)]) == ["cos", "sin"]
    unread = zeros.Unread(graph, folds, lambda index: names(graph, [index]) != ["dot_general"])
    assert (names(graph, unread.dropped), names(graph, unread.stuck)) == (["tanh"], ["dot_general"])


def test_a_masked_cotangent_is_followed_through_the_transpose_of_a_sum_over_devices():
    def loss(safe, x, mask):
        roots = jnp.sqrt(jnp.where(mask, x, 1) if safe else x)
        return jnp.where(mask, lax.psum(roots, "d"), 0).sum()

    def gradient(safe):
        mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
        on_device = jax.grad(lambda *args: loss(safe, *args))
        return jax.shard_map(on_device, mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"))

    args = np.array([0, 4, 0, 9], "f4"), np.array([False, True])
    fused = jaxfuse.fuse(gradient(False), passes=[jaxfuse.SafeWhere()], strict=True)
    assert_same(fused(*args), jax.jit(gradient(True))(*args))


@pytest.mark.parametrize("rate", [0.1, np.inf])
def test_rows_that_no_scatter_touches_vanish_through_an_identity(rate):
    def step(table, rows, rate):
        gradient = jax.grad(lambda table: (table[rows] ** 2).sum())(table)
        return table - rate * lax.stop_gradient(gradient)

    args = normal(4096, 64), jnp.array([3, 3, 9]), rate
    fused = matches_jit(step, *args, passes=[jaxfuse.FoldScatters("always")])
    assert messages(fused, *args, kind="applied")
