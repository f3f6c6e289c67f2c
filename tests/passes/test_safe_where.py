import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, findings, matches_jit, messages
from jax import P, lax

import jaxfuse

PASSES = [jaxfuse.SafeWhere()]
X, SCALE = jnp.array([4.0, 0.25, 0.0, -1.0]), jnp.float32(2)


def root(x, scale):
    return jnp.where(x > 0, jnp.sqrt(scale * x), 0)


def other_polarity(x, scale):
    return jnp.where(x <= 0, scale, scale / x + x * jnp.log(x))


def nested(x, scale):
    return jnp.where(x > 0, jnp.where(x > 1, jnp.sqrt(x - 1), scale * x**-0.5), x)


def chosen_by_result(x, scale):
    y = jnp.log(scale * x)
    return jnp.where(jnp.isfinite(y), y, 0)


def shared_by_two(x, scale):
    y = jnp.sqrt(scale * x)
    return jnp.where(x > 1, y, 0) + jnp.where(x > 0, y * y, 0)


def broadcast(x, scale):
    return jnp.where(x[:, None] > 0, jnp.sqrt(scale * x[:, None]), jnp.ones(3)).sum(1)


def normalized(x, scale):
    rows = jnp.maximum(x, 0)[:, None] * jnp.array([1, scale])
    norm = jnp.linalg.norm(rows, axis=1, keepdims=True)
    return jnp.where(norm > 0, rows / norm, 0)[:, 0]


def custom_jvp(x, scale):
    return jnp.where(x > 0, jax.nn.softplus(jnp.log(x)) * scale, 0)


def scanned(x, scale):
    return lax.scan(lambda scale, x: (scale, root(x, scale)), scale, x)[1]


def rematerialized(x, scale):
    return jax.checkpoint(root)(x, scale)


def in_bfloat16(x, scale):
    return scale * root(x.astype(jnp.bfloat16), 4)


def gradient(fun):
    return jax.grad(lambda *args: fun(*args).sum(), (0, 1))


def fused(fun):
    return jaxfuse.fuse(fun, passes=PASSES, strict=True)


@pytest.mark.parametrize(
    "fun",
    [
        *(root, other_polarity, nested, chosen_by_result, shared_by_two, broadcast),
        *(normalized, custom_jvp, scanned, rematerialized, in_bfloat16),
    ],
)
def test_the_gradient_is_finite_inside_and_outside(fun):
    # Forward mode selects after it multiplies, so it has no NaN to begin with.
    forward = jax.jacfwd(lambda *args: fun(*args).sum(), (0, 1))
    plain = fun, gradient(fun), forward
    rewritten = fused(fun), fused(gradient(fun)), gradient(fused(fun))
    run = jax.jit(lambda *args: [each(*args) for each in (*plain, *rewritten)])
    value, with_nan, expected, fused_value, inside, outside = run(X, SCALE)
    assert not np.isfinite(with_nan[0]).all()
    assert all(np.isfinite(leaf).all() for leaf in expected)
    assert_same((fused_value, inside, outside), (value, expected, expected))


def test_inside_shard_map(mesh):
    sharded = jax.shard_map(root, mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"))
    expected = gradient(fused(root))(X, SCALE)
    assert np.isfinite(expected[0]).all()
    assert_same(fused(gradient(sharded))(X, SCALE), expected)
    assert_same(jax.jit(gradient(fused(sharded)))(X, SCALE), expected)


def test_with_explicit_sharding(mesh):
    explicit = jax.sharding.Mesh(mesh.devices, "d", axis_types=jax.sharding.AxisType.Explicit)
    expected = fused(gradient(root))(X, SCALE)
    assert np.isfinite(expected[0]).all()
    with jax.set_mesh(explicit):
        x = jax.device_put(X, P("d"))
        assert_same(fused(gradient(root))(x, SCALE), expected)
        assert_same(jax.jit(gradient(fused(root)))(x, SCALE), expected)


def test_second_derivatives_are_right_where_a_cotangent_happens_to_be_zero():
    def slope(x):
        return jax.grad(lambda x: (root(x, 1.0) - 2) ** 2)(x)

    assert_same(jax.grad(fused(slope))(4.0), jax.grad(slope)(4.0))
    assert "masked a derivative" in messages(fused(slope), 4.0, kind="applied")


def test_a_nan_from_the_picked_side_stays():
    fun = lambda x, scale: jnp.where(x < 1, jnp.sqrt(scale * x), 0)
    for grad in (fused(gradient(fun)), gradient(fused(fun))):
        assert np.isnan(grad(X, SCALE)[0][3])
    assert findings(fused(fun), X, SCALE, kind="applied")
    assert findings(fused(gradient(fun)), X, SCALE, kind="applied")


def test_a_nan_in_the_values_stays():
    step = fused(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0) * jnp.log(x))
    assert np.isnan(step(X)[3]) and findings(step, X, kind="applied")


def test_a_where_with_nothing_singular_is_left():
    fun = lambda x: jnp.where(x > 0, 2 * x + 1, -x)
    step = matches_jit(fun, X, passes=PASSES)
    assert not findings(step, X, kind="applied") and not findings(step, X, kind="declined")
    assert findings(fused(lambda x: jnp.where(x > 0, 2 / x + 1, -x)), X, kind="applied")


def test_a_custom_derivative_that_mixes_elements_is_declined():
    mixing = jax.custom_jvp(jnp.sin)
    mixing.defjvp(lambda args, tangents: (jnp.sin(*args), tangents[0][::-1]))
    fun = lambda x, scale, sine=mixing: jnp.where(x > 0, sine(scale * x), 0)
    assert_same(gradient(fused(fun))(X, SCALE), gradient(fun)(X, SCALE))
    assert "may mix elements" in messages(fused(fun), X, SCALE, kind="declined")
    assert findings(fused(lambda *args: fun(*args, jnp.sin)), X, SCALE, kind="applied")


def test_a_side_too_long_to_guard_is_reported():
    def fun(x):
        y = x
        for _ in range(100):
            y = jnp.sin(y)
        return jnp.where(x > 0, y, 0)

    [finding] = findings(fused(fun), X, kind="declined")
    assert "only the last 64" in finding.message and finding.line[0] == __file__
    assert "guarded" in messages(fused(fun), X, kind="applied")
