"""What single operations take on the device at hand: `python -m benchmarks.prices`.

The `Target` records and the weights in the table of primitives come from these figures.
"""

import math
import statistics
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.measure import race

# With how many terms a sum of each outlasts its memory traffic.
FUNCTIONS = {
    "mul": (lambda x: x * x, 64),
    "div": (lambda x: 1 / x, 32),
    **{
        name: (getattr(lax, name), 32)
        for name in "sqrt rsqrt exp log tanh logistic erf log1p expm1".split()  # noqa: SIM905
    },
    **{
        name: (getattr(lax, name), 8)
        for name in "sin tan atan asin sinh asinh cbrt erfc erf_inv bessel_i0e".split()  # noqa: SIM905
    },
    "rem": (lambda x: lax.rem(x + 7, x), 8),
    "pow": (lambda x: lax.pow(x, x), 8),
    "atan2": (lambda x: lax.atan2(x, 1 - x), 8),
    "lgamma": (lax.lgamma, 4),
    "digamma": (lax.digamma, 4),
    "zeta": (lambda x: lax.zeta(x + 1, x), 1),
    "polygamma": (lambda x: lax.polygamma(jnp.ones_like(x), x), 1),
    "igamma": (lambda x: lax.igamma(x + 1, x), 1),
    "regularized_incomplete_beta": (lambda x: lax.betainc(x + 1, x + 2, x), 1),
}
PRODUCTS = {
    "bfloat16": ("bfloat16", {}),
    "bfloat16 into float32": ("bfloat16", {"preferred_element_type": jnp.float32}),
    "float16": ("float16", {}),
    "float32": ("float32", {}),
    "float32, high": ("float32", {"precision": "high"}),
    "float32, highest": ("float32", {"precision": "highest"}),
    "int8 into int32": ("int8", {"preferred_element_type": jnp.int32}),
    "int32": ("int32", {}),
    "complex64": ("complex64", {}),
}
GPU_PRODUCTS = {
    "float8 into float32": ("float8_e4m3fn", {"preferred_element_type": jnp.float32}),
    **{
        f"float32, {name}": ("float32", {"precision": name})
        for name in ("BF16_BF16_F32", "BF16_BF16_F32_X3", "BF16_BF16_F32_X6", "TF32_TF32_F32_X3")
    },
}
ALONG_ROWS = {
    "sort": jnp.sort,
    "argsort": jnp.argsort,
    "top_k": lambda x: lax.top_k(x, 8),
    "fft": jnp.fft.rfft,
    "cumsum": partial(jnp.cumsum, axis=1),
}


def uniform(*shape):
    return jax.random.uniform(jax.random.key(0), shape, minval=0.3, maxval=0.9)


def seconds(fun, *args, in_place=False):
    """The median. With `in_place` the result takes the argument's buffer, so no memory is mapped."""
    step, on_gpu = (
        jax.jit(fun, donate_argnums=0 if in_place else ()),
        jax.default_backend() == "gpu",
    )
    args = jax.tree.map(jnp.copy, args)

    def run(calls):
        nonlocal args
        for _ in range(calls):
            result = step(*args)
            args = (result,) if in_place else args
        jax.block_until_ready(result)

    return statistics.median(race({"": run}, rounds=3, calls=5 if on_gpu else 1)[""])


def memory(elements):
    moved = 2 * 4 * elements
    return {"gb_s": moved / seconds(lambda x: x + 1, uniform(elements), in_place=True) / 1e9}


def function(name, elements):
    """The terms are independent, as elements are. Each also takes two additions."""
    fun, terms = FUNCTIONS[name]
    total = lambda x: x + 1e-7 * sum(fun(x + 1e-3 * n) for n in range(terms))
    return {"ns": 1e9 * seconds(total, uniform(elements), in_place=True) / terms / elements}


def product(dtype, options, n):
    x = (8 * uniform(n, n) - 4).astype(dtype)
    fun = lambda a, b: jnp.dot(a, b.T, **options)
    return {"tflop_s": 2 * n**3 / seconds(fun, x, x) / 1e12}


def along_rows(name, elements, length):
    each = 1e9 * seconds(ALONG_ROWS[name], uniform(elements // length, length)) / elements
    return {"ns": each, "ns_a_level": each / math.log2(length)}


def draws(elements):
    bits = lambda key: jax.random.bits(key, (elements,))
    return {"ns": 1e9 * seconds(bits, jax.random.key(0)) / elements}


def measurements(small=False):
    """Names, each with a function that returns some figures. Nanoseconds are for one element."""
    on_gpu = jax.default_backend() == "gpu"
    elements, side = (2**10, 32) if small else (2**26, 8192) if on_gpu else (2**21, 1024)
    some = lambda table: list(table)[: 1 if small else None]
    yield "memory", partial(memory, 4 * elements if on_gpu else 16 * elements)
    products = PRODUCTS | (GPU_PRODUCTS if on_gpu else {})
    for name in some(products):
        yield f"product of {name}", partial(product, *products[name], side)
    for name in some(FUNCTIONS):
        yield name, partial(function, name, elements)
    for name in some(ALONG_ROWS):
        for length in (64,) if small else (64, 1024, 2**16):
            yield f"{name}, rows of {length}", partial(along_rows, name, elements, length)
    yield "random bits", partial(draws, elements)


if __name__ == "__main__":
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for name, measure in measurements():
        print(f"{name:36}", *(f"{key}={value:.4g}" for key, value in measure().items()))
