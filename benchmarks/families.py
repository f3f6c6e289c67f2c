"""Does work keep its speed when it moves into a loop or a branch? One gradient for each family."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxfuse
from benchmarks.measure import timed
from jaxfuse import _jax

IMAGES, MATRIX = (8, 32, 32, 32), (512, 512)
KERNEL = (3, 3, 32, 32)
convolve = partial(
    lax.conv_general_dilated, padding="SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
)
WINDOW = (1, 3, 3, 1), (1, 2, 2, 1), "SAME"


def indices(x):
    return (jnp.arange(4 * len(x)) * 7919) % len(x)


def noisy(x):
    key = jax.random.key(lax.stop_gradient(x[0, 0]).astype(jnp.int32))
    return x * jax.random.normal(key, x.shape)


def positive_definite(x):
    return x @ x.T + jnp.eye(len(x))


# Each is a function, and the shapes of its arguments.
FAMILIES = {
    "convolution": (lambda x, k: convolve(x, k, (1, 1)), IMAGES, KERNEL),
    "strided": (lambda x, k: convolve(x, k, (2, 2)), IMAGES, KERNEL),
    "dilated": (lambda x, k: convolve(x, k, (1, 1), rhs_dilation=(2, 2)), IMAGES, KERNEL),
    "grouped": (lambda x, k: convolve(x, k, (1, 1), feature_group_count=4), IMAGES, (3, 3, 8, 32)),
    "depthwise": (
        lambda x, k: convolve(x, k, (1, 1), feature_group_count=32),
        IMAGES,
        (3, 3, 1, 32),
    ),
    "transposed": (lambda x, k: lax.conv_transpose(x, k, (2, 2), "SAME"), (8, 16, 16, 32), KERNEL),
    "channels first": (lambda x, k: lax.conv(x, k, (1, 1), "SAME"), IMAGES, KERNEL[::-1]),
    "pointwise": (lambda x, k: convolve(x, k, (1, 1)), IMAGES, (1, 1, 32, 128)),
    "1D convolution": (lambda x, k: lax.conv(x, k, (1,), "SAME"), (8, 32, 1024), (32, 32, 5)),
    "3D convolution": (
        lambda x, k: lax.conv(x, k, (1, 1, 1), "SAME"),
        (2, 16, 12, 12, 12),
        (16, 16, 3, 3, 3),
    ),
    "bfloat16 convolution": (
        lambda x, k: convolve(*map(jnp.bfloat16, (x, k)), (1, 1)),
        IMAGES,
        KERNEL,
    ),
    "product": (jnp.matmul, MATRIX, MATRIX),
    "batched product": (partial(jnp.einsum, "bqhd,bkhd->bhqk"), *[(4, 256, 4, 64)] * 2),
    "bfloat16 product": (lambda x, w: jnp.matmul(*map(jnp.bfloat16, (x, w))), MATRIX, MATRIX),
    "elementwise": (lambda x: jax.nn.gelu(x, approximate=False) * jnp.tanh(x), (1024, 1024)),
    "reduction": (lambda x: jax.nn.softmax(x) * jax.nn.standardize(x, 0), (1024, 1024)),
    "max pooling": (lambda x: lax.reduce_window(x, -jnp.inf, lax.max, *WINDOW), IMAGES),
    "sum pooling": (lambda x: lax.reduce_window(x, 0.0, lax.add, *WINDOW), IMAGES),
    "cumulative": (lambda x: jnp.cumsum(x, 1), (1024, 1024)),
    "gather": (lambda x: x[indices(x)], MATRIX),
    "scatter": (lambda x: jax.ops.segment_sum(jnp.tile(x, (4, 1)), indices(x), len(x)), MATRIX),
    "layout": (lambda x: jnp.pad(jnp.concatenate([x.T, x[::-1]]), 1), (1024, 1024)),
    "resize": (lambda x: jax.image.resize(x, (8, 64, 64, 32), "nearest"), IMAGES),
    "sort": (jnp.sort, (64, 512)),
    "top k": (lambda x: lax.top_k(x, 8)[0], (1024, 1024)),
    "fft": (lambda x: jnp.abs(jnp.fft.rfft(x)), (1024, 1024)),
    "cholesky": (lambda x: jnp.linalg.cholesky(positive_definite(x)), (256, 256)),
    "solve": (lambda x: jnp.linalg.solve(positive_definite(x), x), (256, 256)),
    "random": (noisy, (1024, 512)),
}


@dataclasses.dataclass(frozen=True)
class AsIfRewritten:
    """Hands the program on as new, so that its loops are treated like those that a pass makes."""

    def run(self, jaxpr, context):
        return _jax.rebuild(jaxpr, jaxpr.eqns)


def gradient_of(fun):
    return jax.grad(lambda args: (fun(*args).astype(jnp.float32) ** 2).sum())


def calling(step, *args):
    return lambda calls: [jax.block_until_ready(step(*args)) for _ in range(calls)]


def measure(name, target):
    """One gradient on its own, against the same in a loop of one trip and in a branch."""
    fun, *shapes = FAMILIES[name]
    rng, gradient = np.random.default_rng(0), gradient_of(fun)
    args = [jnp.asarray(rng.normal(size=shape) / 8, jnp.float32) for shape in shapes]

    def fresh(args, trips):
        """A loop starts from a copy of its carry, so each form makes one."""
        return lax.optimization_barrier([each * trips for each in args])

    def looped(args, trips):
        return lax.fori_loop(0, trips, lambda _, args: gradient(args), fresh(args, trips))

    def branched(args, trips):
        return [jnp.where(trips > 0, each, 0) for each in gradient(fresh(args, trips))]

    outside = calling(jax.jit(lambda *args: gradient(fresh(*args))), args, jnp.int32(1))
    places = {
        "loop": (looped, AsIfRewritten()),
        "branch": (branched, jaxfuse.SelectToCond("always")),
    }
    for place, (step, rewrite) in places.items():
        inside = calling(jaxfuse.fuse(step, passes=[rewrite], strict=True), args, jnp.int32(1))
        yield timed(outside, inside, target, rounds=11, calls=3, figure=f"{name}, {place}")
