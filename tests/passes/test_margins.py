import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import equations, matches_jit, messages, normal

import jaxfuse
from jaxfuse.transforms.preparing.margins import CutMarginsFirst

PASSES = [jaxfuse.TileRows(8)]


def shifted(rows, dtype=jnp.float32):
    def loss(w, b, x):
        logits = (x.astype(dtype) @ w.astype(dtype)).astype(jnp.float32) + b
        labels = jnp.arange(128)[None, rows]
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, rows], labels).mean()

    return jax.value_and_grad(loss, (0, 1, 2))


ARGS = normal(4, 1024), normal(1024), normal(1, 128, 4)


@pytest.mark.parametrize("rows", [slice(None, -1), slice(1, None), slice(2, -3)], ids=str)
def test_logits_that_are_shifted_are_tiled_along_their_one_sequence(rows):
    steps = jax.jit(step := shifted(rows)), matches_jit(step, *ARGS, passes=PASSES)
    before, after = (
        each.lower(*ARGS).compile().memory_analysis().temp_size_in_bytes for each in steps
    )
    assert after < before / 3


def test_the_margin_passes_a_cast():
    fused = jaxfuse.fuse(shifted(slice(None, -1), jnp.bfloat16), passes=PASSES, strict=True)
    made = (eqn.outvars[0].aval for eqn, _ in equations(fused, *ARGS, name="dot_general"))
    assert max(aval.size for aval in made) <= 16 * 1024


@pytest.mark.parametrize("place", [0, 2])
def test_a_nan_in_the_margin_reaches_the_gradients_that_it_did(place):
    args = list(ARGS)
    args[place] = args[place].at[..., -1, 0].set(jnp.nan)
    fused = matches_jit(shifted(slice(None, -1)), *args, passes=PASSES)
    assert jnp.isnan(fused(*args)[1][0]).any()
    assert "127 rows in 8 tiles" in messages(fused, *args, kind="applied")


def cut_like_jit(fun, *args):
    fused = matches_jit(fun, *args, passes=[CutMarginsFirst()])
    assert "a slice is taken" in messages(fused, *args, kind="applied")
    return fused(*args)


def test_the_margin_passes_elementwise_work_on_an_explicit_mesh():
    grad = jax.grad(lambda w, x: jnp.sin((x @ w / 2)[:, :-1]).sum())
    with jax.set_mesh(jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Explicit,))):
        cut_like_jit(grad, normal(8, 512), jax.device_put(normal(4, 64, 8), jax.P("d")))


@pytest.mark.parametrize(("dtype", "scale"), [(jnp.bfloat16, 1), (jnp.float16, 256)])
def test_the_pieces_of_a_narrow_sum_neither_round_nor_overflow(dtype, scale):
    padded = lambda x, w: jnp.pad(x, [(0, 32), (0, 0)], constant_values=1).T @ w
    w = scale * jnp.r_[jnp.ones(257), jnp.full(32, -8)][:, None]
    assert (cut_like_jit(padded, jnp.ones((257, 512), dtype), w.astype(dtype)) == scale).all()
