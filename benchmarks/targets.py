"""Each benchmark yields its figures, against `jax.jit` with the state donated."""

import functools
import statistics
import time

import jax
import jax.numpy as jnp

import jaxfuse
from benchmarks import cpu_record, families, images, never_worse, processes, starts, workloads
from benchmarks.measure import MIB, compared, entrant, figures, fuse, h100s, jit, timed
from jaxfuse.cost.compiled import read_figures
from jaxfuse.cost.work import total_flops
from jaxfuse.kernels.build import build

# What "not worse" allows.
AS_FAST, AS_SMALL = ">= 0.95x", "<= 1.02x"
BENCHMARKS = {}


def benchmark(fun):
    BENCHMARKS[fun.__name__] = fun
    return fun


def memory(before, after, peak=None, temporaries=None):
    if peak:
        yield compared("peak MiB", before.peak_bytes / MIB, after.peak_bytes / MIB, peak)
    if temporaries:
        sizes = before.temporary_bytes / MIB, after.temporary_bytes / MIB
        yield compared("temporaries MiB", *sizes, temporaries)


def run(workload, speed, rounds=9, calls=3, ours=None, **limits):
    step, *args = workload
    steps = jit(step), ours or fuse(step)
    yield timed(*(entrant(each, *args) for each in steps), speed, rounds, calls)
    yield from memory(*(figures(each, *args) for each in steps), **limits)


def shapes_of(tree):
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), tree)


def compile_both(workload, mesh=None, **options):
    step, *args = workload
    if mesh:
        args = workloads.place(shapes_of(args), mesh)
    return figures(jit(step), *args), figures(fuse(step, **options), *args)


def filled(workload):
    step, *args = workload
    return step, *jax.tree.map(lambda a: jnp.full(a.shape, 1e-3).astype(a.dtype), args)


def tiled(tiles):
    forced = jaxfuse.TileRows(tiles)
    return [forced if type(each) is type(forced) else each for each in jaxfuse.default_passes()]


@benchmark
def dense():
    yield from run(workloads.dense(), AS_FAST, rounds=15, peak=AS_SMALL)


@benchmark
def small_leaves():
    step = lambda state, x: [leaf + x for leaf in state]
    state = [jnp.full(8, i, jnp.float32) for i in range(300)]
    yield from run((step, state, jnp.ones(8)), "<= 1.25x", rounds=21, calls=100)


@benchmark
def gpt():
    step, *args = workloads.gpt()
    steps = [each.lower(*args).compile() for each in (jit(step), fuse(step))]
    # jit's 800 MiB of temporaries cost it less if it has just used them, so both cases are shown.
    for after in ("another", "itself"):
        entrants = (entrant(each, *args) for each in steps)
        yield timed(*entrants, ">= 1.3x", 5, 1, f"ms, after {after}", after)
    yield from memory(*map(read_figures, steps), peak="<= 0.35x")


@benchmark
def long_context():
    yield from run(workloads.long_context(), AS_FAST, rounds=7, calls=1, peak=AS_SMALL)


@benchmark
def convnet():
    yield from run(images.convnet(), AS_FAST, rounds=7, calls=1, peak="<= 0.5x")


@benchmark
def unet():
    yield from run(images.unet(), AS_FAST, rounds=7, calls=1, peak="<= 0.5x")


@benchmark
def primitives():
    for name in families.FAMILIES:
        yield from families.measure(name, ">= 0.8x")


@benchmark
def cpu_target():
    yield from cpu_record.results()


@benchmark
def multisteps():
    yield from run(workloads.multisteps(), ">= 3x", rounds=7, calls=8, peak="<= 1.15x")


@benchmark
def layerdrop():
    yield from run(workloads.layerdrop(), ">= 2.5x", peak=AS_SMALL)


@benchmark
def layerdrop_block():
    def gate(keep, layer, x, weights):
        return jaxfuse.conditional_block(keep, layer, x, weights, otherwise=lambda x, _: x)

    yield from run(workloads.layerdrop(), ">= 3x", ours=jit(workloads.layerdrop(gate)[0]))


@benchmark
def loss_scaled():
    yield from run(workloads.loss_scaled(), AS_FAST, rounds=15, peak=AS_SMALL)


@benchmark
def scanned():
    yield from run(filled(workloads.scanned()), ">= 1x", rounds=5, calls=1, temporaries="<= 0.25x")


@benchmark
def unrolled():
    yield from run(filled(workloads.unrolled()), AS_FAST, rounds=5, calls=1, temporaries="<= 0.8x")


@benchmark
def long_context_limit():
    workload = workloads.long_context()
    ours = fuse(workload[0], memory_limit="160MiB")
    yield from run(workload, "<= 1.2x", rounds=7, calls=1, ours=ours, peak="< 160")


@benchmark
def nnx_small():
    from flax import nnx

    def in_place(wrap):
        step, model, optimizer, x = workloads.nnx_small()
        call = wrap(step, model, optimizer)
        return entrant(lambda _: call(x), None)

    partial = in_place(lambda step, *objects: nnx.jit_partial(step, *objects, graph=False))
    ours = in_place(
        lambda step, *objects: functools.partial(
            jaxfuse.flax.train_step(step, donate=True), *objects
        )
    )
    yield timed(partial, ours, "<= 1.2x", rounds=21, calls=50, figure="ms, to jit_partial")


@benchmark
def two_processes():
    yield from processes.launch()


benchmark(starts.second_start)


@benchmark
def first_call():
    def seconds(depth):
        step, *args = workloads.training(*workloads.language_model(64, depth, 2, 16, abstract=True))
        fused, spans = fuse(step), []
        jax.clear_caches()
        # The second step finds the trace cached, so it is the rewriting alone.
        for stage in (fused.eval_shape, fused.trace):
            start = time.perf_counter()
            stage(*args)
            spans.append(time.perf_counter() - start)
        return spans

    def cold(wrap, step, state, batch):
        def call(_):
            jax.clear_caches()
            jax.block_until_ready(wrap(step)(jax.tree.map(jnp.copy, state), batch))

        return call

    small, large = ([seconds(depth) for _ in range(3)] for depth in (8, 80))
    (_, rewrite_8), (trace_80, rewrite_80) = (
        [1e3 * statistics.median(each) for each in zip(*runs)] for runs in (small, large)
    )
    yield compared("rewriting, ms: 8 and 80 blocks", rewrite_8, rewrite_80, "<= 13x")
    yield compared("80 blocks, ms: trace, rewriting", trace_80, rewrite_80, "<= 3x")
    for name in ("dense", "gpt"):
        workload = getattr(workloads, name)()
        steps = (cold(wrap, *workload) for wrap in (jit, fuse))
        yield timed(*steps, "<= 1.5x", rounds=2, calls=1, figure=f"{name}, ms")


@benchmark
def h100_gpt2():
    yield from memory(*compile_both(workloads.gpt2(), h100s(), passes=tiled(8)), peak="<= 0.8x")


@benchmark
def h100_gpt2_limit():
    step, *args = workloads.gpt2()
    args = workloads.place(args, h100s())
    steps = jit(step), fuse(step, memory_limit="4GiB")
    yield from memory(*(figures(each, *args) for each in steps), peak="< 4096")
    work = (total_flops(each.trace(*args).jaxpr) / 1e12 for each in steps)
    yield compared("TFLOP", *work, "<= 1.35x")


def fsdp(peak, **options):
    before, after = compile_both(workloads.fsdp(h100s(8)), **options)
    yield from memory(before, after, peak=peak)
    yield looped_collectives(before, after)


def looped_collectives(before, after):
    counts = before.collectives_in_loops, after.collectives_in_loops
    return compared("collectives in loops", *counts, "<= 0")


@benchmark
def h100_fsdp():
    yield from fsdp("<= 0.5x", passes=tiled(8))


@benchmark
def h100_fsdp_limit():
    yield from fsdp("< 3584", memory_limit="3.5GiB")


@benchmark
def h100_scanned():
    yield from memory(*compile_both(workloads.scanned(), h100s()), temporaries="<= 0.25x")


@benchmark
def h100_unrolled():
    before, after = compile_both(workloads.unrolled(), h100s())
    yield from memory(before, after, temporaries=AS_SMALL)
    yield compared("launches", before.launches, after.launches, "<= 520")


@benchmark
def h100_first_call():
    step, *args = workloads.unrolled()
    args = workloads.place(shapes_of(args), h100s())

    def cold(wrap):
        def call(_):
            jax.clear_caches()
            build.cache_clear()
            wrap(step).lower(*args).compile()

        return call

    yield timed(cold(jit), cold(fuse), "<= 1.5x", rounds=3, calls=1, figure="unrolled, ms")


@benchmark
def h100_update_only():
    passes = [jaxfuse.FuseElementwise("always")]
    before, after = compile_both(workloads.update_only(), h100s(), passes=passes)
    yield from memory(before, after, temporaries="< 4")
    yield compared("launches", before.launches, after.launches, "<= 20")


@benchmark
def h100_never_worse():
    yield from never_worse.results(never_worse.WORKLOADS)


@benchmark
def h100_optimizers():
    yield from never_worse.results(never_worse.UPDATES)


@benchmark
def h100_accumulate():
    before, after = compile_both(workloads.accumulate(h100s(8), abstract=True))
    yield looped_collectives(before, after)
    counts = (each.collectives["all-reduce"] for each in (before, after))
    yield compared("all-reduces a call", *counts, "<= 1x")
