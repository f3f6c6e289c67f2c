"""Steps that call a kernel of their own are tiled along the axes that it keeps apart."""

from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from helpers import equations, matches_jit, messages, normal
from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental import pallas as pl

import jaxfuse

TILES = [jaxfuse.TileRows(4)]
ARGS = normal(8, 4), normal(4, 64)


def doubled(x_ref, out_ref):
    out_ref[...] = 2 * x_ref[...]


def numbered(x_ref, out_ref):
    out_ref[...] = x_ref[...] + pl.program_id(0)


def by_row(kernel, read=lambda i: (i, 0)):
    def call(x):
        block = lambda index: pl.BlockSpec((1, x.shape[1]), index)
        specs = {"in_specs": [block(read)], "out_specs": block(lambda i: (i, 0))}
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pl.pallas_call(kernel, like, grid=len(x), **specs, interpret=True)(x)

    return call


def batched(x):
    return jax.vmap(by_row(numbered))(x.reshape(len(x), 2, -1)).reshape(x.shape)


@pytest.mark.parametrize(
    ("kernel", "is_tiled"),
    [
        (by_row(doubled), True),
        (batched, True),
        (by_row(numbered), False),
        (by_row(doubled, lambda i: (7 - i, 0)), False),
    ],
    ids=["grid", "vmap", "it knows its place", "other rows"],
)
def test_a_pallas_kernel_joins_a_tile_loop_if_its_programs_are_independent(kernel, is_tiled):
    fused = matches_jit(lambda x, w: jnp.sin(kernel(x @ w)) @ w.T, *ARGS, passes=TILES)
    [(_, scope)] = equations(fused, *ARGS, name="pallas_call")
    assert bool(scope.parents) == is_tiled


@pytest.mark.parametrize("rate", [0, 0.1])
def test_cudnns_attention_joins_a_tile_loop_unless_it_draws(rate):
    def loss(w, x):
        q = (x @ w).reshape(8, 16, 4, 16)
        return fused_attention_stablehlo.dot_product_attention(q, q, q, dropout_rate=rate).sum()

    args = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((4, 64), (8, 16, 4))]
    checks = "check_cudnn_version", "check_is_flash_attention", "check_compute_capability"
    with mock.patch.multiple(
        fused_attention_stablehlo, **dict.fromkeys(checks, lambda *_, **__: 99999)
    ):
        fused = jaxfuse.fuse(jax.grad(loss), passes=TILES, strict=True)
        [(eqn, _)] = equations(fused, *args, name="dot_product_attention_bwd_wrapper")
        assert len(eqn.invars[0].aval.shape) == 4 and eqn.invars[0].aval.shape[0] == (
            8 if rate else 2
        )
        assert rate or "in 4 tiles" in messages(fused, *args, kind="applied")
