"""Clipped AdamW steps of published models: run on a CPU, and compiled for an H100."""

import functools
import time

import jax
import optax
from jax import lax

import jaxfuse
from benchmarks import workloads
from benchmarks.against_experts import chosen_peak, teraflops
from benchmarks.measure import MIB, Result, compared, entrant, figures, fuse, h100s, jit, timed
from benchmarks.published.models import MODELS
from benchmarks.targets import AS_FAST, AS_SMALL, BENCHMARKS, memory, shapes_of
from jaxfuse.cost.compiled import read_figures
from jaxfuse.tolerance import first_difference, jitter

OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
# An H100 gets so many times the batch.
LARGER = 16
LANGUAGE_MODELS = "gpt2", "llama", "bert"


def training(name, **options):
    loss, params, statistics, batch = MODELS[name](**options)

    def step(state, batch):
        trained, statistics, key = state
        key, used = jax.random.split(key)
        grads, statistics = jax.grad(loss, has_aux=True)(trained[0], statistics, batch, used)
        return workloads.apply(OPTIMIZER, trained, grads), statistics, key

    return step, ((params, OPTIMIZER.init(params)), statistics, jax.random.key(0)), batch


def under_limits(step, args, before):
    """Yields figures, and returns the step under a quarter of `jit`'s temporaries, or nearest."""
    held, temporaries = before.peak_bytes - before.temporary_bytes, before.temporary_bytes
    smallest = fuse(step, memory_limit="least")
    least = chosen_peak(smallest, *args)
    yield compared("least peak MiB", before.peak_bytes / MIB, least / MIB, "<= 1x")
    limited = fuse(step, memory_limit=held + temporaries // 4)
    try:
        peak = chosen_peak(limited, *args)
    except jaxfuse.MemoryLimitError:
        limited, peak = smallest, least
    yield compared("limit: temporaries MiB", temporaries / MIB, (peak - held) / MIB, "<= 0.25x")
    work = (1e3 * teraflops(each, *args) for each in (fuse(step, passes=()), limited))
    yield compared("limit: GFLOP", *work, "<= 1.4x")
    return limited


def on_a_cpu(name):
    step, state, batch = training(name)
    plain, ours = (each.lower(state, batch).compile() for each in (jit(step), fuse(step)))

    def results(compiled, state):
        """Adam's moments show each gradient. Its first update shows only signs."""
        (_, moments), *rest = compiled(jax.tree.map(lambda a: a.copy(), state), batch)
        return moments, rest

    expected, jittered = results(plain, state), results(plain, jitter(state))

    def checked(label, compiled, speed):
        difference = first_difference(results(compiled, state), expected, jittered)
        differs = int(bool(difference))
        yield Result(f"{label}: {difference or 'differences'}", 0, differs, differs, "<= 0")
        yield raced(plain, compiled, speed, f"{label}: ms")

    def raced(first, second, speed, figure):
        entrants = entrant(first, state, batch), entrant(second, state, batch)
        return timed(*entrants, speed, 2 if name in LANGUAGE_MODELS else 7, 1, figure)

    yield from checked("default", ours, AS_FAST)
    yield from memory(before := read_figures(plain), read_figures(ours), peak=AS_SMALL)
    if name in LANGUAGE_MODELS:
        forced = fuse(step, passes=[jaxfuse.TileRows(4)]).lower(state, batch).compile()
        yield raced(forced, ours, AS_FAST, "to TileRows(4): ms")
        sizes = memory(read_figures(forced), read_figures(ours), peak=AS_SMALL)
        yield from (each.of("to TileRows(4)") for each in sizes)
        return  # Their gradients alone take over a quarter of the temporaries.
    limited = yield from under_limits(step, (state, batch), before)
    yield from checked("limit", limited.lower(state, batch).compile(), ">= 0x")  # No target.


def for_an_h100(name):
    step, state, batch = training(name)
    larger = lambda a: jax.ShapeDtypeStruct((LARGER * len(a), *a.shape[1:]), a.dtype)
    args = workloads.place((shapes_of(state), jax.tree.map(larger, batch)), h100s())
    before, after = figures(jit(step), *args), figures(fuse(step), *args)
    yield from memory(before, after, peak=AS_SMALL)
    yield compared("launches", before.launches, after.launches, "<= 1x")
    yield from under_limits(step, args, before)


def first_calls(name):
    """Seconds to a compiled step, under half of `jit`'s temporaries. Then on a batch an eighth shorter."""
    step, state, batch = training(name)
    along = -1 if name in (*LANGUAGE_MODELS, "lstm") else 0
    shorter = jax.tree.map(
        lambda a: lax.slice_in_dim(a, 0, a.shape[along] * 7 // 8, 1, along), batch
    )

    def seconds(wrapped):
        jax.clear_caches()
        for each in batch, shorter:
            start = time.perf_counter()
            wrapped.lower(state, each).compile()
            yield time.perf_counter() - start

    plain, before = [*seconds(baseline := jit(step))], figures(baseline, state, batch)
    saved = before.temporary_bytes // (3 if name == "llama" else 2)  # Its gradients take over half.
    ours = [*seconds(fuse(step, memory_limit=before.peak_bytes - saved))]
    yield compared("first call, s", plain[0], ours[0], "<= 2.5x")
    yield compared("a nearby shape, s", plain[1], ours[1], "<= 1.5x")


for each in MODELS:
    BENCHMARKS[f"published_first_calls_{each}"] = functools.partial(first_calls, each)
    BENCHMARKS[f"published_{each}"] = functools.partial(on_a_cpu, each)
    BENCHMARKS[f"h100_published_{each}"] = functools.partial(for_an_h100, each)
