"""On a CPU, convolutions that move into a loop or a branch are in XLA's one fast layout."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same, count, normal
from jax import lax

import jaxfuse

CHANNELS_LAST = "NHWC", "HWIO", "NHWC"
convolve = partial(lax.conv_general_dilated, padding="SAME", dimension_numbers=CHANNELS_LAST)
CONVOLUTIONS = {
    "plain": lambda x, k: convolve(x, k, (1, 1)),
    "strided": lambda x, k: convolve(x, k, (2, 2)),
    "dilated": lambda x, k: convolve(x, k, (1, 1), rhs_dilation=(2, 2)),
    "grouped": lambda x, k: convolve(x, k[:, :, :2], (1, 1), feature_group_count=2),
    "depthwise": lambda x, k: convolve(x, k[:, :, :1], (1, 1), feature_group_count=4),
    "transposed": lambda x, k: lax.conv_transpose(x, k, (2, 2), "SAME"),
    "channels first": lambda x, k: lax.conv(x[:, :4], k.T, (1, 1), "SAME"),
    "one dimension": lambda x, k: lax.conv(x[:, :4, 0], k[0].T, (1,), "SAME"),
}
X, KERNEL = normal(8, 6, 6, 4), normal(3, 3, 4, 4) / 6


def slow_layouts(step, *args):
    layouts = re.findall(r"dim_labels=([\w>-]+)", step.lower(*args).compile().as_text())
    assert layouts
    return {each for each in layouts if not re.fullmatch(r"b(\d+)f_\1io->b\1f", each)}


def assert_fast_and_right(step, plain, *args):
    assert not slow_layouts(step, *args) - slow_layouts(plain, *args)
    assert_same(step(*args), plain(*args))


def loss_of(name, gate=lambda flag, body: body()):
    return lambda k, x, flag: (gate(flag, lambda: jnp.tanh(CONVOLUTIONS[name](x, k))) ** 2).sum()


def where(flag, body):
    return jnp.where(flag, body(), 0)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_in_tiles(name):
    step = jax.grad(loss_of(name), (0, 1))
    fused = jaxfuse.fuse(step, passes=[jaxfuse.TileRows(2)], strict=True)
    assert count(fused, KERNEL, X, True, name="scan")
    assert_fast_and_right(fused, jax.jit(step), KERNEL, X, True)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_in_a_branch(name):
    step = jax.grad(loss_of(name, where), (0, 1))
    fused = jaxfuse.fuse(step, passes=[jaxfuse.SelectToCond("always")], strict=True)
    assert count(fused, KERNEL, X, True, name="cond")
    assert_fast_and_right(fused, jax.jit(step), KERNEL, X, True)


def over_kernels(fun):
    return lambda k, *args: jax.vmap(fun, (0, None, None))(jnp.stack([k, -k]), *args).sum()


@pytest.mark.parametrize("rewrite", [jaxfuse.TileRows(2), jaxfuse.SelectToCond("always")])
@pytest.mark.parametrize("wrap", [lambda fun: fun, over_kernels], ids=["grad", "grad of vmap"])
def test_under_an_outer_gradient(rewrite, wrap):
    loss = loss_of("strided", where)
    inner = jax.shard_map(
        jaxfuse.fuse(loss, passes=[rewrite], strict=True),
        mesh=jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Auto,)),
        in_specs=jax.P(),
        out_specs=jax.P(),
    )
    steps = [jax.jit(jax.grad(wrap(each), (0, 1))) for each in (inner, loss)]
    assert re.search(r"(scan|cond)\[", str(steps[0].trace(KERNEL, X, True).jaxpr))
    assert_fast_and_right(*steps, KERNEL, X, True)


@pytest.mark.parametrize("residuals", ["recompute", "save"])
@pytest.mark.parametrize("logs", [False, True])
def test_in_a_block(residuals, logs):
    def block(flag, body):
        logged = lambda: (jax.debug.callback(lambda: None), body())[1]
        return jaxfuse.conditional_block(flag, logged if logs else body, residuals=residuals)

    steps = (jax.jit(jax.grad(loss_of("plain", gate), (0, 1))) for gate in (block, where))
    assert_fast_and_right(*steps, KERNEL, X, True)


def test_other_platforms_get_the_convolution_as_it_was():
    step = jax.jit(loss_of("channels first", jaxfuse.conditional_block))
    text = step.trace(KERNEL, X, True).lower(lowering_platforms=("cuda",)).as_text()
    assert "[b, f, 0, 1]x[o, i, 0, 1]" in text
