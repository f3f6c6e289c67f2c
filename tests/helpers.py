"""What the tests share: comparing with `jax.jit`, and looking into a rewritten step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfuse
from jaxfuse import compat
from jaxfuse.graph import walk
from jaxfuse.tolerance import first_difference

needs_mosaic = pytest.mark.skipif(not compat.HAS_MOSAIC_GPU, reason="needs in-place Mosaic GPU")
needs_triton = pytest.mark.skipif(not compat.HAS_TRITON, reason="this JAX has no Pallas Triton")
TRITON = pytest.param("triton", marks=needs_triton)


def import_nnx():
    reason = "this release of Flax can't import NNX on this release of JAX"
    return pytest.importorskip("flax.nnx", reason=reason, exc_type=ImportError)


def normal(*shape, seed=0, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


def assert_same(actual, expected):
    """Equal structure and types, and values within the documented tolerance."""
    difference = first_difference(actual, expected)
    assert difference is None, difference


def matches_jit(fun, *args, passes, **options):
    """Checks `fun` under `passes` against `jax.jit`, and returns the fused function."""
    fused = jaxfuse.fuse(fun, passes=passes, strict=True, **options)
    expected = jax.jit(fun)(*args)
    assert_same(fused(*args), expected)
    return fused


def equations(fused, *args, name):
    """The rewritten program's equations of one primitive, at any depth, each with its scope."""
    return [pair for pair in walk(fused.trace(*args).jaxpr) if pair[0].primitive.name == name]


def count(fused, *args, name):
    return len(equations(fused, *args, name=name))


def findings(fused, *args, kind):
    """What the passes reported as "applied" or as "declined". Compiles nothing."""
    prepared = fused._prepared_for(args)
    return [f for _, found in prepared.rewritten.findings for f in found if f.kind == kind]


def messages(fused, *args, kind):
    return "\n".join(finding.message for finding in findings(fused, *args, kind=kind))
