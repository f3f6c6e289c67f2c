"""The targets that are set by a version by hand: common patterns, and full-size steps."""

import functools

import optax

import jaxfuse
from benchmarks import workloads
from benchmarks.experts import llm, llm_by_hand, patterns
from benchmarks.measure import MIB, compared, entrant, figures, fuse, h100s, jit, timed
from benchmarks.targets import AS_FAST, AS_SMALL, BENCHMARKS, benchmark, compile_both, memory, run
from jaxfuse.context import live_flops
from jaxfuse.cost.compiled import peak_bytes
from jaxfuse.cost.traffic import bytes_sent
from jaxfuse.planner.capacity import room_on

GIB = 2**30


def fit_of(fused, *args):
    return fused._prepared_for(args).fit


def chosen_peak(fused, *args):
    """As the search compiled it."""
    return fit_of(fused, *args).compiled.peak


def compilations(fit):
    return compared("compilations", 1, len(fit.tries), "<= 4")


def under_a_limit(build, mib):
    (step, *args), by_hand = build(), jit(build(by_hand=True)[0])
    ours = fuse(step, memory_limit=mib * MIB)
    yield from memory(figures(jit(step), *args), figures(ours, *args), peak=f"<= {mib}")
    yield compilations(fit_of(ours, *args))
    entrants = entrant(by_hand, *args), entrant(ours, *args)
    yield timed(*entrants, "<= 1.15x", rounds=9, calls=1, figure="ms, to that by hand")


@benchmark
def attention():
    yield from run(patterns.attention(), ">= 1.4x", rounds=7, calls=1, peak="<= 0.6x")


@benchmark
def attention_limit():
    yield from under_a_limit(patterns.attention, 260)


CONTRASTIVE = [patterns.PATTERNS[f"contrastive{each}"] for each in ("", "_eye", "_diag")]


@benchmark
def contrastive():
    for build in CONTRASTIVE:
        yield from run(build(), ">= 2x", calls=1, peak="<= 0.25x")


@benchmark
def contrastive_limit():
    for build in CONTRASTIVE:
        yield from under_a_limit(build, 26)


@benchmark
def long_scan_limit():
    yield from under_a_limit(patterns.PATTERNS["long_scan_few_rows"], 2)


@benchmark
def embedding():
    yield from run(patterns.embedding(), ">= 25x", calls=10, peak="<= 105")


@benchmark
def other_patterns():
    """Those without a target on a CPU."""
    small = patterns.stacked_cast(small=True), patterns.label_gather(small=True)
    for workload in (patterns.muon(), patterns.long_scan(), *small):
        yield from run(workload, AS_FAST, rounds=15, calls=2, peak=AS_SMALL)


@benchmark
def h100_patterns():
    for build, targets in [
        (patterns.label_gather, {"peak": "<= 4900"}),
        (patterns.embedding, {"peak": "<= 105"}),
        (patterns.stacked_cast, {"temporaries": "<= 260"}),
        (patterns.stacked_copy, {"temporaries": "<= 130"}),
        (patterns.attention, {"peak": AS_SMALL}),
        (patterns.contrastive, {"peak": AS_SMALL}),
        (patterns.long_scan, {"peak": AS_SMALL}),
    ]:
        for result in memory(*compile_both(build(), h100s()), **targets):
            yield result.of(build.__name__)


@benchmark
def h100_muon():
    before, after = compile_both(patterns.muon(), h100s())
    yield compared("update alone: launches", before.launches, after.launches, "<= 160")
    model = workloads.language_model(512, 12, 8, 512, abstract=True)
    before, after = compile_both(workloads.training(*model, tx=optax.contrib.muon(1e-3)), h100s())
    yield compared("whole step: launches", before.launches, after.launches, "<= 0.5x")
    yield from memory(before, after, peak=AS_SMALL)


@benchmark
def h100_ragged_experts():
    step, *args = patterns.ragged_experts()
    args, ours = workloads.place(args, h100s()), fuse(step, memory_limit=GIB)
    yield from memory(figures(jit(step), *args), figures(ours, *args), peak="<= 1024")
    work = (teraflops(each, *args) for each in (fuse(step, passes=()), ours))
    yield compared("TFLOP", *work, "<= 1.4x")


def full_size(name, model=llm.Llama):
    return getattr(llm, name)(devices=jaxfuse.offline_devices("h100", 8), model=model)


@functools.cache
def peak_and_sent(name, version=None):
    """GiB under `jit`: of the plain step, or of a version by hand."""
    step, *args = full_size(name, llm_by_hand.BY_HAND[name].get(version, llm.Llama))
    return compiled_gib(jit(step), *args)


def compiled_gib(step, *args):
    compiled = step.lower(*args).compile()
    return peak_bytes(compiled) / GIB, bytes_sent(compiled.as_text()) / GIB


def version_by_hand(name, offload):
    return [*llm_by_hand.BY_HAND[name]][-offload]


def teraflops(fused, *args):
    """For each device."""
    prepared = fused._prepared_for(args)
    return live_flops(prepared.context, prepared.program.jaxpr) / 1e12


def fitted(name, gib, flops, **options):
    """`flops` bounds the ratio to `jit`'s. `None` allows a tenth more than the version by hand."""
    step, *args = full_size(name)
    ours, reference = fuse(step, **options), step
    if flops is None:
        version = version_by_hand(name, "offload" in options)
        reference = full_size(name, llm_by_hand.BY_HAND[name][version])[0]
    peaks, sent = zip(peak_and_sent(name), compiled_gib(ours, *args))
    yield compared("peak GiB", *peaks, f"<= {gib:.4g}")
    yield compilations(fit_of(ours, *args))
    work = teraflops(fuse(reference, passes=()), *args), teraflops(ours, *args)
    yield compared("TFLOP" if flops else "TFLOP, to that by hand", *work, f"<= {flops or 1.1}x")
    if sent[0]:
        yield compared("GiB sent", *sent, "<= 1.1x")


def least(name, offload=False):
    step, *args = full_size(name)
    by_hand, _ = peak_and_sent(name, version_by_hand(name, offload))
    fit = fit_of(fuse(step, memory_limit="least", offload=offload), *args)
    yield compared("peak GiB, to that by hand", by_hand, fit.compiled.peak / GIB, "<= 1.1x")
    yield compilations(fit)


for name, gib, flops, options in [
    ("long_attention", 23, 1.25, {}),
    ("dpo", 24.5, 1.15, {}),
    ("tensor_parallel", 4.8, None, {}),
    ("sharded_accumulation", 6, None, {}),
    ("moe", 17.5, None, {}),
    ("long_fsdp", 35, None, {}),
    ("long_fsdp", 25, None, {"offload": True}),
    ("naive_fsdp", 25, None, {}),
]:
    BENCHMARKS["_".join(["h100", name, *options])] = functools.partial(
        fitted, name, gib, flops, memory_limit=int(gib * GIB), **options
    )
for name in llm_by_hand.BY_HAND:
    BENCHMARKS[f"h100_least_{name}"] = functools.partial(least, name, offload=name == "long_fsdp")


@benchmark
def h100_no_limit_given():
    allocator = room_on(jaxfuse.offline_devices("h100")).pool
    yield from fitted("naive_fsdp", allocator / GIB, 1.35)


@benchmark
def h100_replicated_accumulation():
    step, *args = full_size(name := "replicated_accumulation")
    peaks, sent = zip(peak_and_sent(name), compiled_gib(fuse(step), *args))
    yield compared("peak GiB", *peaks, AS_SMALL)
    yield compared("GiB sent", *sent, "<= 0.45x")
