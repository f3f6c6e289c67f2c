import logging
import math
import re

import jax
import jax.numpy as jnp
import pytest
from generated.forced import Recompute
from helpers import assert_same, compiler_that_refuses, count, matches_jit, messages, normal
from jax import lax

import jaxfuse
from benchmarks import workloads
from jaxfuse.cost.compiled import peak_bytes
from jaxfuse.cost.work import total_flops
from jaxfuse.planner.sizes import parse_limit


def rowwise(x, w):
    return x + jnp.tanh(jnp.sin(x @ w)) @ w.T


def normalised(x, w):
    """Batch statistics and a softmax leave no dimension to tile."""
    h = x @ w
    return x + jax.nn.softmax(jnp.sin(h - h.mean(0))) @ w.T


def unrolled(layer, depth=8):
    def loss(weights, x):
        for w in weights:
            x = layer(x, w)
        return (x**2).mean()

    return jax.grad(loss), [normal(16, 64, seed=seed) / 8 for seed in range(depth)], normal(512, 16)


def scanned(layer):
    loss = lambda ws, x: (lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0] ** 2).mean()
    return jax.grad(loss), normal(8, 16, 64) / 8, normal(512, 16)


def convolutional():
    def loss(kernels, x):
        for kernel in kernels:
            h = lax.conv(x, kernel, (1, 1), "SAME")
            x = jnp.tanh(jnp.sin(h - h.mean((0, 2, 3), keepdims=True)))
        return (x**2).mean()

    return jax.grad(loss), [normal(4, 4, 3, 3, seed=s) / 6 for s in range(12)], normal(8, 4, 32, 32)


def peak(step, *args):
    return peak_bytes(step.lower(*args).compile())


@pytest.mark.parametrize(
    ("workload", "lever"),
    [
        (lambda: unrolled(rowwise), "tiles"),
        (lambda: unrolled(normalised), "recomputed"),
        (lambda: scanned(normalised), "recomputed"),
        (convolutional, "recomputed"),
    ],
    ids=["tiled", "unrolled", "scanned", "convolutional"],
)
def test_fits_with_the_cheapest_lever(workload, lever, caplog):
    step, *args = workload()
    limit = int(0.6 * peak(jax.jit(step), *args))
    with caplog.at_level(logging.INFO, "jaxfuse"):
        fused = matches_jit(step, *args, passes=None, memory_limit=limit)
    assert peak(fused, *args) <= limit and len(caplog.records) <= 5
    applied = messages(fused, *args, kind="applied")
    assert lever in applied and ("recomputed" in applied) == (lever == "recomputed")
    before, after = (total_flops(each.trace(*args).jaxpr) for each in (jax.jit(step), fused))
    assert after < 1.5 * before and "FLOP more" in applied


def test_a_step_that_fits_gets_only_its_usual_passes():
    step, *args = unrolled(rowwise, 2)
    roomy, usual = jaxfuse.fuse(step, memory_limit="1 GB"), jaxfuse.fuse(step)
    assert roomy.lower(*args).as_text() == usual.lower(*args).as_text()


@pytest.mark.parametrize("limit", [100, 100_000])
def test_a_limit_out_of_reach_raises_before_anything_is_donated(limit):
    grad, weights, x = unrolled(normalised, 2)
    step = lambda ws, x: jax.tree.map(jnp.subtract, ws, grad(ws, x))
    with pytest.raises(jaxfuse.MemoryLimitError, match=r"(?s)least peak.*test_memory_limit.py:\d+"):
        jaxfuse.fuse(step, memory_limit=limit, donate=True)(weights, x)
    assert not weights[0].is_deleted()


@pytest.mark.parametrize("build", [unrolled, scanned])
def test_effects_happen_once_and_draws_stay(build):
    seen = []

    def layer(x, w):
        jax.debug.callback(seen.append, x.sum())
        return normalised(jnp.where(jax.random.bernoulli(jax.random.key(0), 0.8, x.shape), x, 0), w)

    step, *args = build(layer)
    fused = matches_jit(step, *args, passes=[Recompute()])
    jax.effects_barrier()
    assert len(seen) == 2 * 8 and "recomputed" in messages(fused, *args, kind="applied")


@pytest.mark.parametrize("build", [unrolled, scanned])
def test_what_the_users_checkpoint_saves_stays_saved(build):
    step, *args = build(jax.checkpoint(normalised, policy=jax.checkpoint_policies.dots_saveable))
    fused = matches_jit(step, *args, passes=[Recompute()])
    plain = jaxfuse.fuse(step, passes=())
    assert count(fused, *args, name="dot_general") <= count(plain, *args, name="dot_general")


def test_a_nan_in_the_backward_pass_does_not_spread_to_recomputed_values():
    step, weights, x = unrolled(lambda x, w: rowwise(x, w))
    grad_x = jax.grad(lambda x, ws: sum(g.sum() for g in step(ws, x)[:1]))
    x = x.at[0, 0].set(jnp.nan)
    assert_same(
        jaxfuse.fuse(grad_x, passes=[Recompute(256)], strict=True)(x, weights), grad_x(x, weights)
    )


def test_recomputation_shows_on_a_gpu(h100s):
    step, *args = unrolled(normalised)
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct([16 * n for n in a.shape], a.dtype), args)
    args = workloads.place(shapes, h100s())
    fused = jaxfuse.fuse(step, passes=[Recompute()], strict=True)
    assert peak(fused, *args) < 0.6 * peak(jax.jit(step), *args)
    assert "58.5 GiB" in messages(
        jaxfuse.fuse(jnp.sin, memory_limit="auto"), args[1], kind="declined"
    )


def test_auto_asks_for_a_number_where_the_device_reports_no_size():
    with pytest.raises(jaxfuse.JaxfuseError, match="Give a number"):
        jaxfuse.fuse(jnp.sin, memory_limit="auto")(1.0)


def test_raises_under_an_outer_jit():
    with pytest.raises(jaxfuse.JaxfuseError, match="outermost"):
        jax.jit(jaxfuse.fuse(jnp.sin, memory_limit="1GiB"))(1.0)


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("16GiB", 16 << 30),
        ("16 gb", 16 * 10**9),
        ("1.5G", 15 * 10**8),
        (" 16\N{NO-BREAK SPACE}Gi\r\n", 16 << 30),
        ("2 megabytes", 2 * 10**6),
        ("512 MIB", 512 << 20),
        ("1024", 1024),
        (".5GB", 5 * 10**8),
        ("8 Gbytes", 8 * 10**9),
        ("2 gibibytes", 2 << 30),
        (8e9, 8 * 10**9),
        (" Auto", "auto"),
    ],
)
def test_sizes_as_people_type_them(typed, size):
    assert parse_limit(typed) == size


@pytest.mark.parametrize(
    "typed", ["", "lots", "1,5G", "-1G", "16 gigobytes", "16 grams", "80%", 0, 0.8, True, [1]]
)
def test_bad_sizes_name_the_argument(typed):
    with pytest.raises((TypeError, ValueError), match="memory_limit must be"):
        jaxfuse.fuse(jnp.sin, memory_limit=typed)


def test_recomputes_beside_partial_sums():
    gradient, weights, x = unrolled(rowwise, depth=4)
    step = lambda weights, x: gradient(jax.reshard(weights, jax.P(reduced={"d"})), x)
    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        args = jax.device_put(weights, jax.P()), jax.device_put(x, jax.P("d"))
        whole = lambda *args: jax.reshard(step(*args), jax.P())
        fused = matches_jit(whole, *args, passes=[Recompute()])
        assert "recomputed" in messages(fused, *args, kind="applied")


def test_recomputation_keeps_the_options_that_a_pass_asked_for():
    class Asking:
        def run(self, jaxpr, context):
            context.compiler_options["xla_embed_ir_in_executable"] = False
            return jaxpr

    step, *args = scanned(normalised)
    limit = int(0.7 * peak(jax.jit(step), *args))
    fused = jaxfuse.fuse(step, passes=[Asking()], memory_limit=limit)
    assert "recomputed" in messages(fused, *args, kind="applied")
    assert "xla_embed_ir_in_executable" in dict(fused._prepared_for(args).program.compiler_options)


def test_symbolic_shapes_have_no_peak():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 8"), jnp.float32)
    for fun in (jnp.sin, lambda x: x):
        with pytest.raises(jaxfuse.JaxfuseError, match=r"memory_limit.*symbolic"):
            jax.export.export(jaxfuse.fuse(fun, memory_limit="1GiB"))(rows)


@pytest.mark.parametrize("layer", [rowwise, normalised])
@pytest.mark.slow
def test_the_least_peak_can_be_kept_and_no_limit_reaches_less(layer):
    step, *args = unrolled(layer, 3)

    def least_named(limit):
        with pytest.raises(jaxfuse.MemoryLimitError) as caught:
            jaxfuse.fuse(step, memory_limit=limit).lower(*args)
        return int(re.search(r"([\d,]+) bytes\)", str(caught.value))[1].replace(",", ""))

    least, usual = least_named(1024), peak(jax.jit(step), *args)
    assert least_named(least - 1) == least < usual
    for limit in (least, (least + usual) // 2):
        assert least <= peak(jaxfuse.fuse(step, memory_limit=limit), *args) <= limit


def test_fits_a_step_that_the_compiler_refuses_as_it_is():
    step, *args = unrolled(rowwise, 3)
    limit = peak(jax.jit(step), *args) * 9 // 10
    with compiler_that_refuses(limit):
        fused = matches_jit(step, *args, passes=None, memory_limit=limit)
        report = fused.explain(*args)
    assert report.to_dict()["fuse"]["peak_bytes"] <= limit
    assert "refused a candidate as too large: RESOURCE_EXHAUSTED" in str(report)


def test_says_so_if_the_compiler_refuses_everything():
    with compiler_that_refuses(0), pytest.raises(jaxfuse.MemoryLimitError, match="Nothing compil"):
        jaxfuse.fuse(jnp.sin, memory_limit="1GB")(1.0)


@pytest.mark.parametrize(
    "use",
    [
        lambda: jaxfuse.fuse(jnp.sin, memory_limit="1GB")(1.0),
        lambda: jaxfuse.fuse(jnp.sin).explain(1.0),
        lambda: jaxfuse.tune(jnp.sin, 1.0),
    ],
    ids=["memory_limit", "explain", "tune"],
)
def test_other_errors_of_the_compiler_are_raised(use):
    broken = compiler_that_refuses(0, "INTERNAL: bad kernel")
    with broken, pytest.raises(jax.errors.JaxRuntimeError, match="bad kernel"):
        use()


@pytest.mark.parametrize("place", [jnp.asarray, jax.device_get], ids=["jax", "numpy"])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "inner jit"])
def test_peaks_count_a_closed_over_array_once(place, wrap):
    table, x = place(normal(256, 256)), normal(1, 256)
    step = wrap(lambda x: jnp.tanh(x @ table) @ table)
    report = jaxfuse.fuse(step).explain(x).to_dict()
    assert table.nbytes < report["fuse"]["peak_bytes"] < 1.1 * table.nbytes
    with pytest.raises(jaxfuse.MemoryLimitError):
        jaxfuse.fuse(step, memory_limit=table.nbytes)(x)


def pairwise():
    """In its smallest tiles it does little but launch kernels."""
    loss = lambda w, x: jax.nn.logsumexp(jnp.sin((x @ w) @ x.T), 0).sum()
    return jax.grad(loss), normal(2, 2), normal(2048, 2)


def test_least_stops_where_a_tenth_of_the_memory_would_double_the_time():
    step, *args = pairwise()
    fit = jaxfuse.fuse(step, memory_limit="least", strict=True)._prepared_for(tuple(args)).fit
    chosen, smallest = map(fit.shrinker.estimate, (fit.settings, fit.shrinker.smallest[0]))
    tenths = math.log(smallest.peak_bytes / chosen.peak_bytes, 0.9)
    assert smallest.seconds >= chosen.seconds * 2**tenths * 0.99
    assert chosen.peak_bytes < fit.shrinker.estimate(fit.shrinker.usual).peak_bytes / 10


def test_a_limit_that_costs_much_says_so_once_with_one_that_does_not(caplog):
    step, *args = pairwise()
    with pytest.raises(jaxfuse.MemoryLimitError) as missed:
        jaxfuse.fuse(step, memory_limit=1, strict=True).lower(*args)
    fused = jaxfuse.fuse(step, memory_limit=missed.value.least_peak, strict=True)
    with caplog.at_level(logging.WARNING, "jaxfuse"):
        fused(*args), fused(*args)
        [message] = caplog.messages
        [milder] = re.findall(r'x the time, and memory_limit="(.*)" under 3x', message)
        jaxfuse.fuse(step, memory_limit=milder, strict=True)(*args)
    assert caplog.messages == [message]
