"""Clipped AdamW steps of published models: run on a CPU, and compiled for an H100."""

import functools

import jax
import optax

import jaxfuse
from benchmarks import workloads
from benchmarks.against_experts import chosen_peak, teraflops
from benchmarks.measure import MIB, Result, compared, entrant, figures, fuse, h100s, jit, timed
from benchmarks.published.models import MODELS
from benchmarks.targets import AS_FAST, AS_SMALL, BENCHMARKS, benchmark, memory, shapes_of
from jaxfuse.cost.compiled import read_figures
from jaxfuse.tolerance import first_difference, jitter

OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
# An H100 gets so many times the batch.
LARGER = 16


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
        entrants = entrant(plain, state, batch), entrant(compiled, state, batch)
        yield timed(*entrants, speed, rounds=7, calls=1, figure=f"{label}: ms")

    yield from checked("default", ours, AS_FAST)
    peak = "<= 0.9x" if name in ("gpt2", "llama", "bert") else AS_SMALL
    yield from memory(before := read_figures(plain), read_figures(ours), peak=peak)
    limited = yield from under_limits(step, (state, batch), before)
    yield from checked("limit", limited.lower(state, batch).compile(), ">= 0x")  # No target.


@benchmark
def published_at_real_widths():
    for name in ("gpt2", "llama", "bert"):
        step, *args = training(name, wide=True)
        ours = fuse(step)
        programs = [each.lower(*args).compile() for each in (jit(step), ours)]
        yield from (each.of(name) for each in memory(*map(read_figures, programs), peak=AS_SMALL))
        if ours._prepared_for(tuple(args)).rewritten.passes_that("applied") != ["donate"]:
            entrants = (entrant(each, *args) for each in programs)
            yield timed(*entrants, AS_FAST, rounds=2, calls=1).of(name)


def for_an_h100(name):
    step, state, batch = training(name)
    larger = lambda a: jax.ShapeDtypeStruct((LARGER * len(a), *a.shape[1:]), a.dtype)
    args = workloads.place((shapes_of(state), jax.tree.map(larger, batch)), h100s())
    before, after = figures(jit(step), *args), figures(fuse(step), *args)
    yield from memory(before, after, peak=AS_SMALL)
    yield compared("launches", before.launches, after.launches, "<= 1x")
    yield from under_limits(step, args, before)


for each in MODELS:
    BENCHMARKS[f"published_{each}"] = functools.partial(on_a_cpu, each)
    BENCHMARKS[f"h100_published_{each}"] = functools.partial(for_an_h100, each)
