"""Faults found by `generated`, each cut down to a small step."""

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same, normal
from jax import P, lax

import jaxfuse

X, W = normal(4, 3), normal(3, 3)


def identity_with(rule):
    identity = jax.custom_vjp(lambda h: h)
    identity.defvjp(lambda h: (identity(h), h), lambda h, cotangent: (rule(h, cotangent),))
    return identity


def skipping(fun):
    return jaxfuse.fuse(fun, passes=[jaxfuse.SelectToCond("always")], strict=True)


def outer_gradient(step):
    return jax.jit(jax.grad(lambda *args: step(*args).sum()))


@pytest.mark.parametrize("wrap", [lambda fun: fun, jax.checkpoint], ids=["bare", "checkpoint"])
def test_a_discarded_custom_vjp_still_adds_to_an_outer_gradient(wrap):
    with_penalty = wrap(identity_with(lambda h, cotangent: cotangent + h))
    fun = lambda w, flag: jnp.where(flag, with_penalty(X @ w), X)
    assert_same(outer_gradient(skipping(fun))(W, False), outer_gradient(fun)(W, False))


def test_a_discarded_custom_vjp_keeps_its_effects():
    calls = []
    logged = identity_with(lambda h, ct: (jax.debug.callback(calls.append, ct), ct)[1])
    outer_gradient(skipping(lambda w, flag: jnp.where(flag, logged(X @ w), X)))(W, False)
    jax.effects_barrier()
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("rule", "moves"),
    [(lambda h, ct: ct * jnp.cos(h), True), (lambda h, ct: ct / (1 + jnp.abs(ct).max()), False)],
    ids=["linear", "clipping"],
)
def test_only_a_linear_custom_vjp_moves_under_another_transformation(rule, moves):
    step = skipping(lambda w, flag: jnp.where(flag, identity_with(rule)(X @ w), X))
    assert ("cond[" in str(jax.make_jaxpr(step)(W, False))) == moves


def test_a_scale_with_a_custom_vjp_is_differentiated_trip_by_trip(mesh):
    clipped = identity_with(lambda _, cotangent: jnp.clip(cotangent, -1, 1))

    @jax.shard_map(mesh=mesh, in_specs=(P(), P(None, "d")), out_specs=P())
    def fun(scale, rows):
        add = lambda total, row: (total + lax.psum(row, "d") * clipped(scale), None)
        return lax.scan(add, jnp.zeros(1), rows)[0]

    step = jaxfuse.fuse(fun, passes=[jaxfuse.CoalesceCollectives()], strict=True)
    args = jnp.float32(2), jnp.ones((3, 4))
    assert_same(outer_gradient(step)(*args), outer_gradient(fun)(*args))
