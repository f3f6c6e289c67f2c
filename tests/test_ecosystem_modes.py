"""A rewritten step under JAX's modes and tools, from several threads, and over a long life."""

import gc
import logging
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from ecosystem import FORCED, QUICKLY
from helpers import assert_same, messages, normal
from jax import lax
from jax.experimental import checkify
from jax.experimental.compilation_cache import compilation_cache

import jaxfuse

X = normal(32, 4)


def step(stack, x):
    def loss(stack):
        h, _ = lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, stack)
        return jnp.log(1 + h**2).mean()

    value, grads = jax.value_and_grad(loss)(stack)
    return stack - grads, value


def layers(dtype=jnp.float32):
    return normal(3, 4, 4, dtype=dtype)


def forced(fun=step, **options):
    return jaxfuse.fuse(fun, passes=FORCED, strict=True, **options)


def assert_rewritten(fused, *args):
    applied = messages(fused, *args, kind="applied")
    assert "stacked updates run inside" in applied
    assert " tiles" in applied


@pytest.fixture(scope="module")
def expected():
    return jax.jit(step)(layers(), X)


def test_x64():
    with jax.enable_x64(True):
        args = layers(jnp.float64), normal(32, 4, dtype=jnp.float64)
        fused = forced(compiler_options=QUICKLY)
        assert_rewritten(fused, *args)
        assert_same(
            fused(*args), jax.jit(step, compiler_options=QUICKLY)(*args), before=(args[0], None)
        )


def test_disable_jit_runs_the_python_and_donates_nothing():
    fused, state = forced(lambda x: x + 1 if x[0, 0] > 9 else x - 1, donate=True), X + 0
    with jax.disable_jit():
        assert_same(fused(state), state - 1)


@pytest.mark.parametrize("earlier_calls", [0, 2])
@pytest.mark.parametrize(("mode", "bad"), [(jax.debug_nans, -1.0), (jax.debug_infs, 0.0)])
def test_debugging_modes_name_the_operation_at_fault(mode, bad, earlier_calls):
    fused = forced(lambda state: state + jnp.log(state), donate=True)
    with mode(True):
        for _ in range(earlier_calls):
            fused(jnp.ones(3))
        with pytest.raises(FloatingPointError, match="encountered in log"):
            fused(jnp.full(3, bad, jnp.float32))


def test_a_sound_step_passes_debug_nans_and_the_transfer_guard(expected):
    fused, stack = forced(compiler_options=QUICKLY), layers()
    with jax.debug_nans(True), jax.transfer_guard("disallow"):
        results = [fused(stack, X) for _ in range(2)]
    assert_same(results, [expected] * 2, before=[(layers(), None)] * 2)


def test_copying_a_shared_buffer_passes_the_transfer_guard():
    fused, shared = forced(lambda pair: (pair[0] + 1, pair[1] * 2), donate=True), X + 0
    with jax.transfer_guard("disallow"):
        result = fused((shared, shared))
    assert_same(result, (X + 1, X * 2))


def test_checkify_outside_finds_what_it_finds_under_jit(expected):
    errors = checkify.float_checks | checkify.index_checks
    checked = jax.jit(checkify.checkify(forced(), errors), compiler_options=QUICKLY)
    error, result = checked(layers(), X)
    assert error.get() is None
    assert_same(result, expected, before=(layers(), None))
    assert "nan generated" in checked(layers(), X.at[20].set(jnp.inf))[0].get()


def test_checkify_inside_keeps_its_checks(expected):
    def guarded(stack, x):
        checkify.check(x.max() < 9, "the batch is too large")
        return step(stack, x)

    fused = forced(checkify.checkify(guarded), compiler_options=QUICKLY)
    assert_rewritten(fused, layers(), X)
    assert_same(fused(layers(), X)[1], expected, before=(layers(), None))
    assert "too large" in fused(layers(), X + 9)[0].get()


@pytest.mark.parametrize("shape", ["32, 4", "rows, 4"])
def test_export(shape, expected):
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), X.dtype)
    exported = jax.export.export(forced())(layers(), batch)
    assert_same(
        jax.jit(exported.call, compiler_options=QUICKLY)(layers(), X),
        expected,
        before=(layers(), None),
    )


def test_the_persistent_cache_serves_a_step_that_is_fused_again(tmp_path, caplog, expected):
    settings = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: getattr(jax.config, name) for name in settings}

    def configure(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    configure(settings)
    try:
        with caplog.at_level(logging.DEBUG, "jax._src.compiler"):
            results = [forced(donate=True, compiler_options=QUICKLY)(layers(), X) for _ in range(2)]
    finally:
        configure(before)
    assert caplog.text.count("cache hit for 'jit_step'") == 1
    assert_same(results, [expected] * 2, before=[(layers(), None)] * 2)


def test_explicit_sharding(expected):
    mesh = jax.make_mesh(
        (4,), ("d",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:4]
    )
    with jax.set_mesh(mesh):
        args = jax.device_put(layers(), jax.P()), jax.device_put(X, jax.P("d"))
        fused = forced(compiler_options=QUICKLY)
        assert_rewritten(fused, *args)
        result = fused(*args)
    assert_same(result, expected, before=(layers(), None))
    assert result[0].sharding.is_fully_replicated


def test_under_filter_jit(expected):
    fused = forced()
    outer = eqx.filter_jit(lambda model, x: fused(model["stack"], x))
    assert_same(outer({"stack": layers(), "name": "static"}, X), expected, before=(layers(), None))


def test_threads_race_for_the_first_call(expected):
    fused, together = forced(donate=True, compiler_options=QUICKLY), threading.Barrier(3)

    def train(_):
        together.wait()
        return [fused(layers(), X) for _ in range(20)]

    with ThreadPoolExecutor(together.parties) as pool:
        assert_same(list(pool.map(train, range(3))), [[expected] * 20] * 3)


def live_objects():
    gc.collect()
    return len(gc.get_objects()) + len(jax.live_arrays())


def test_memory_is_flat_over_ten_thousand_calls():
    fused, stack = forced(lambda stack, x: (stack + 1, x.sum()), donate=True), layers()
    counts = []
    for calls in (10, 10_000):
        for _ in range(calls):
            stack, _ = fused(stack, X)
        counts.append(live_objects())
    assert counts[1] - counts[0] < 100


def test_dropped_functions_free_their_programs_and_constants():
    def use_and_drop(run):
        constant = normal(4)
        fused = jaxfuse.fuse(lambda x: lax.sin(x) * constant[None], donate=True, strict=True)
        if run:
            fused(X + 0)
        return [weakref.ref(each) for each in (fused, constant, fused.trace(X).jaxpr.jaxpr)]

    use_and_drop(run=True)
    before = live_objects()
    references = [each for nth in range(200) for each in use_and_drop(run=nth % 20 == 0)]
    live_objects()
    assert not [each() for each in references if each() is not None]
    del references
    assert live_objects() - before < 200
