"""The targets on graphs, scans and rollouts, against the fix by hand."""

import functools

import jax

from benchmarks import workloads
from benchmarks.against_experts import teraflops
from benchmarks.experts import algebra, patterns
from benchmarks.measure import compared, entrant, figures, fuse, h100s, jit, timed
from benchmarks.targets import BENCHMARKS, benchmark, memory
from jaxfuse.cost.compiled import read_figures


def against(baseline, ours, args, time, peak, calls=2):
    baseline, ours = (each.lower(*args).compile() for each in (baseline, ours))
    if time:
        yield timed(entrant(baseline, *args), entrant(ours, *args), time, 9, calls)
    if peak:
        yield from memory(read_figures(baseline), read_figures(ours), peak=peak)


def by_hand(build, time, peak, calls=2, **options):
    step, *args = build()
    results = against(jit(build(by_hand=True)[0]), fuse(step, **options), args, time, peak, calls)
    return (each.of("to that by hand") for each in results)


def under_a_limit(build):
    step, *args = build(by_hand=True)
    limit = int(1.3 * figures(jit(step), *args).peak_bytes)
    return (each.of("limit") for each in by_hand(build, "<= 1.3x", "<= 1.3x", memory_limit=limit))


def on_an_h100(build):
    step, *args = build()
    args = workloads.place(jax.eval_shape(lambda: args), h100s())
    steps = fuse(build(by_hand=True)[0], passes=()), fuse(step)
    yield compared(
        "MFLOP, to those by hand", *(1e6 * teraflops(each, *args) for each in steps), "<= 1.2x"
    )


for name in "gp_variance", "outer_product_mean", "merged_lora", "typed_edges":
    BENCHMARKS[name] = functools.partial(by_hand, algebra.PATTERNS[name], "<= 1.5x", "<= 1.3x")
    BENCHMARKS[f"h100_{name}"] = functools.partial(on_an_h100, algebra.PATTERNS[name])
BENCHMARKS["embedding_by_hand"] = functools.partial(
    by_hand, patterns.embedding, "<= 1.3x", None, 100
)
BENCHMARKS["selective_scan"] = functools.partial(under_a_limit, algebra.selective_scan)


@benchmark
def shuffled_rollout():
    step, *args = algebra.shuffled_rollout()
    yield from against(jit(step), fuse(step), args, ">= 1x", None)
    yield from by_hand(algebra.shuffled_rollout, None, "<= 1.15x")


@benchmark
def messages():
    step, *args = algebra.messages()
    yield from against(jit(step), fuse(step), args, ">= 1x", "<= 0.5x")
    yield from under_a_limit(algebra.messages)
