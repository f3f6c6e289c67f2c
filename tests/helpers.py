"""What the tests share: comparing with `jax.jit`, and looking into a rewritten step."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfuse
from jaxfuse import _jax
from jaxfuse._jax import dispatch
from jaxfuse.cost.compiled import peak_bytes
from jaxfuse.donation.state import state_before
from jaxfuse.ir import walk
from jaxfuse.tolerance import first_difference, jitter

needs_mosaic = pytest.mark.skipif(not _jax.HAS_MOSAIC_GPU, reason="needs in-place Mosaic GPU")
needs_triton = pytest.mark.skipif(not _jax.HAS_TRITON, reason="this JAX has no Pallas Triton")
TRITON = pytest.param("triton", marks=needs_triton)
BACKENDS = pytest.param("mosaic", marks=needs_mosaic), TRITON


def import_nnx():
    reason = "this release of Flax can't import NNX on this release of JAX"
    return pytest.importorskip("flax.nnx", reason=reason, exc_type=ImportError)


def normal(*shape, seed=0, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


def assert_same(actual, expected, jittered=None, *, before=None, may_vanish=False):
    """Equal structure and types, and values within the tolerance. See `first_difference`."""
    difference = first_difference(actual, expected, jittered, before=before, may_vanish=may_vanish)
    assert difference is None, difference


def updated_state(jitted, *args):
    """`before` for a call of `jitted`. It is a copy, so the call may donate its arguments."""

    def copy(leaf):
        aval = jax.typeof(leaf)
        readable = jnp.issubdtype(aval.dtype, jnp.inexact) and not _jax.defers_reduction(aval)
        return np.array(leaf) if readable else None

    return jax.tree.map(copy, state_before(dispatch.jit(jitted).call(args, {})))


def matches_jit(fun, *args, passes, noisy=False, may_vanish=False, **options):
    """Checks `fun` under `passes` against `jax.jit`, and returns the fused function.

    State that comes back is compared by its change. `noisy` is for a step with a leaf that is zero
    but for rounding, and `may_vanish` for one whose discarded work holds a NaN or Inf.
    """
    fused = jaxfuse.fuse(fun, passes=passes, strict=True, **options)
    jitted = jax.jit(fun)
    expected, before = jitted(*args), updated_state(jitted, *args)
    jittered = jitted(*jitter(args)) if noisy else None
    assert_same(fused(*args), expected, jittered, before=before, may_vanish=may_vanish)
    return fused


def equations(fused, *args, name):
    """The rewritten program's equations of one primitive, at any depth, each with its scope."""
    return [pair for pair in walk(fused.trace(*args).jaxpr) if pair[0].primitive.name == name]


def count(fused, *args, name):
    return len(equations(fused, *args, name=name))


def findings(fused, *args, kind):
    """What the passes reported as "applied" or as "declined". Compiles nothing."""
    prepared = fused._prepared_for(args)
    return [f for turn in prepared.rewritten.turns for f in turn.findings if f.kind == kind]


def messages(fused, *args, kind):
    return "\n".join(finding.message for finding in findings(fused, *args, kind=kind))


@contextlib.contextmanager
def compiler_that_refuses(most_bytes, message="RESOURCE_EXHAUSTED: Out of memory while autotuning"):
    """A GPU's compiler tries kernels out on real buffers, so it fails on what doesn't fit."""
    compile_ = jax.stages.Lowered.compile

    def compile_if_small(lowered, *args, **kwargs):
        compiled = compile_(lowered, *args, **kwargs)
        if peak_bytes(compiled) > most_bytes:
            raise jax.errors.JaxRuntimeError(message)
        return compiled

    with mock.patch.object(jax.stages.Lowered, "compile", compile_if_small):
        yield
