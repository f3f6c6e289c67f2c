"""Every axis rule is checked by running it: tiles must add up to the whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, normal
from jax import lax

from jaxfuse import _jax
from jaxfuse.analysis.axes import AxisWalk, tiled_axes
from jaxfuse.analysis.dimensions import axis_rules_of
from jaxfuse.analysis.tile_loops import TileLoop
from jaxfuse.ir import Graph, inline_calls
from jaxfuse.ir.axis_rules import Partial
from jaxfuse.transforms.tiles import Tile, empty_total

INDICES = np.array([[3, 0], [1, 1], [2, 5], [0, 4]])
NHWC = ("NHWC", "HWIO", "NHWC")


def gradient(fun):
    return lambda x: jax.vjp(fun, x)[1](fun(x))


def conv(x, kernel, groups=1):
    return lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=NHWC, feature_group_count=groups
    )


PROGRAMS = {
    "elementwise": lambda x: jnp.where(x > 0, x, x[:1] * x[0, 0, 0]),
    "reshapes": lambda x: (
        x.reshape(24, 2),
        x.reshape(2, 2, 12),
        x.reshape(6, 8),
        x[None].squeeze(0),
    ),
    "permuted reshape": lambda x: lax.reshape(x, (2, 24), (2, 0, 1)),
    "transpose": lambda x: x.transpose(2, 0, 1),
    "reductions": lambda x: (x.sum((0, 2)), x.max(1), x.min(0), x.prod(0), x.argmax(1)),
    "bools": lambda x: ((x > 0).all(0), (x > 1).any((0, 1))),
    "dot": lambda x: jnp.einsum("bij,bkj->bik", x, x + 1),
    "along an axis": lambda x: (x.cumsum(1), x.sort(0), x[::-1], lax.top_k(x, 2)),
    "slices": lambda x: (x[1:3], x[:, ::2], lax.dynamic_slice(x, (1, 2, 0), (4, 2, 2))),
    "update": lambda x: lax.dynamic_update_slice(x, x[:, :2] + 1, (1, 3, 0)),
    "joins": lambda x: (
        jnp.concatenate([x, x + 1], 1),
        jnp.stack([x, -x], 1),
        jnp.tile(x, (1, 2, 1)),
    ),
    "splits": lambda x: (jnp.split(x, 2, 1), jnp.unstack(x, axis=2)),
    "pad": lambda x: lax.pad(x, 1.0, [(1, -1, 0), (0, 0, 0), (0, 0, 1)]),
    "iota": lambda x: lax.broadcasted_iota(jnp.float32, x.shape, 1) * x,
    "bitcast": lambda x: lax.bitcast_convert_type(x, jnp.uint8),
    "lookup": gradient(lambda x: x[INDICES % 4] ** 2),
    "take along": gradient(lambda x: jnp.take_along_axis(x, INDICES[:, None], 1) ** 2),
    "scatters": lambda x: (x.at[INDICES[0]].set(x[:2]), x.at[:, INDICES[:, 0]].add(x[:, :4])),
    "convolution": gradient(lambda x: conv(x[..., None] * x[0, 0], x[:2, :2, :, None] * x[0, 0])),
    "depthwise": gradient(lambda x: conv(x[..., None] * x[0, 0], x[:2, :2, None], groups=2)),
    "pooling": gradient(
        lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 2, 1), (1, 2, 1), "SAME")
    ),
    "other reductions": lambda x: (
        lax.reduce((x, -x), (0.0, 1.0), lambda a, b: (a[0] + b[0], a[1] * b[1]), (1,)),
        lax.reduce_window(x, 1.0, lax.mul, (1, 2, 1), (1, 2, 1), "SAME"),
        lax.approx_max_k(x, 2, 1),
        x.at[INDICES[0]].multiply(x[:2]),
    ),
    "fft": lambda x: (jnp.fft.irfft(jnp.fft.rfft(x)), jnp.fft.fft2(x)),
    "solves": lambda x: (
        root := jnp.linalg.cholesky(square := x @ x.mT + jnp.eye(6)),
        lax.linalg.triangular_solve(root, x, left_side=True, lower=True),
        lax.linalg.triangular_solve(root, x.mT, lower=True),
        (lax.linalg.lu(square), jnp.linalg.qr(square)),
        lax.linalg.tridiagonal_solve(x[..., 0], 9 + x[..., 0], x[..., 1], x),
    ),
    "experts": gradient(lambda x: lax.ragged_dot(x[0], x.mT, jnp.array([1, 0, 3, 1]))),
}


def by_tiles(loop, values):
    parts = [loop.outputs[var] for var in loop.outputs]
    totals = list(map(empty_total, loop.outputs, parts))
    for start in range(loop.rows):
        tile = Tile(loop.rows, 1, start)
        operands = [tile.take(values[var], axis) for var, axis in loop.inputs]
        totals = list(map(tile.gather, totals, tile.run(loop, operands), parts))
    return totals


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_each_axis_rule_reproduces_its_equation(program):
    def pairs(x):
        jaxpr = inline_calls(jax.make_jaxpr(program)(x))
        graph = Graph(jaxpr)
        values = dict(zip([*jaxpr.jaxpr.constvars, *graph.invars], [*jaxpr.consts, x]))
        for index, eqn in enumerate(graph.eqns):
            operands = [a.val if hasattr(a, "val") else values[a] for a in eqn.invars]
            values.update(zip(eqn.outvars, _jax.bind(eqn, operands)))
            for rule in axis_rules_of(eqn, indexed=eqn.primitive.name.startswith("ragged")):
                if all(var.aval.shape[axis] % 2 == 0 for var, axis in tiled_axes(eqn, rule)):
                    loop = TileLoop.of(graph, 2, {index: rule})
                    yield by_tiles(loop, values), [values[var] for var in loop.outputs]

    checked = jax.jit(lambda x: list(pairs(x)))(normal(4, 6, 2))
    assert checked
    for tiled, whole in checked:
        assert_same(tiled, whole)


def parts_of_results(fun, *args):
    graph = Graph(inline_calls(jax.make_jaxpr(fun)(*args)))
    rules = AxisWalk(args[0].shape[0]).spread(graph, [(graph.invars[0], 0)]).rules
    parts = {v: p for at in rules for v, p in zip(graph.eqns[at].outvars, rules[at].results)}
    return [parts.get(var, "mixed") for var in graph.outvars]


@pytest.mark.parametrize(
    ("fun", "expected"),
    [
        (lambda x: (x.T, x.reshape(-1), x.sum(0), x.max()), [1, 0, Partial.SUM, Partial.MAX]),
        (lambda x: (x.cumsum(0), x.sort(0), x[::-1], x[1:], x.prod(0)), ["mixed"] * 5),
        (lambda x: [lax.squeeze(x[None, :, :1], (0, 2))], [0]),
        (jax.checkpoint(lambda x: [x + lax.rng_uniform(0.0, 1.0, ())]), ["mixed"]),
        (jax.checkpoint(lambda x: [x.sum(0).astype(jnp.bfloat16)]), [Partial.SUM]),
        (lambda x: (jnp.fft.fft2(x), x.T.reshape(-1)), ["mixed"] * 2),
        (lambda x: lax.scan(lambda c, row: (c + row, c), x[0], x), ["mixed"] * 2),
        (lambda x: lax.scan(lambda c, _: (jnp.sin(c), c.T @ c), x, length=2), [0, Partial.SUM]),
        (lambda x: lax.scan(lambda c, _: (c - c.mean(0), None), x, length=2)[:1], ["mixed"]),
        (lambda x: [lax.cond(True, jnp.sin, jnp.zeros_like, x)], [0]),
        (lambda x: [lax.cond(True, jnp.sin, lambda x: x[::-1], x)], ["mixed"]),
        (jax.checkpoint(lambda x: [jnp.sqrt(x.sum(0))]), ["mixed"]),
    ],
)
def test_where_the_leading_dimension_ends_up(fun, expected):
    assert parts_of_results(fun, normal(4, 3)) == expected
