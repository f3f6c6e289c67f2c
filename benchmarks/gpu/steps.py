"""Whole steps on the device's clock: the workloads with default arguments, and under limits."""

import functools
import statistics
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import optax

from benchmarks import images, workloads
from benchmarks.experts import llm, masked, patterns
from benchmarks.measure import MIB, entrant, fuse, jit, race
from jaxfuse.context import estimate_in
from jaxfuse.cost.compiled import read_figures
from jaxfuse.ir import inline_calls

_COMPILERS = 8
_ROUND_SECONDS = 0.02


def muon_step():
    model = workloads.language_model(512, 4, 8, 512, abstract=True)
    return workloads.training(*model, tx=optax.contrib.muon(1e-3))


def long_attention():
    return llm.long_attention(devices=jax.devices())


BY_DEFAULT = {
    **{
        name: getattr(workloads, name)
        for name in ("dense", "multisteps", "layerdrop", "scanned", "unrolled", "update_only")
    },
    **{
        name: patterns.PATTERNS[name]
        for name in ("embedding", "stacked_cast", "stacked_copy", "label_gather")
    },
    "masked_tokens": masked.masked_tokens,
    "dense_experts": masked.dense_experts,
    "muon": muon_step,
    "convnet": images.convnet,
}
UNDER_LIMITS = {
    "gpt2, 4 layers": (functools.partial(workloads.gpt2, 4), ("6GiB", "3GiB")),
    "long_attention": (long_attention, ("23GiB",)),
    "attention": (patterns.attention, ("200MiB",)),
    "contrastive": (patterns.contrastive, ("26MiB",)),
}


def drawn(tree):
    """Arrays for its shapes. Constant data would run faster than real data does."""

    def draw(path, leaf):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return jnp.copy(leaf)
        is_moment = ".mu" in (name := jax.tree_util.keystr(path)) or ".nu" in name
        if is_moment or not leaf.shape:
            return jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding)
        noise = jax.random.normal(jax.random.key(0), leaf.shape, "float32")
        values = 0.02 * noise if jnp.issubdtype(leaf.dtype, jnp.floating) else 100 * abs(noise)
        return jax.device_put(values.astype(leaf.dtype), leaf.sharding)

    return jax.tree.map_with_path(draw, tree)


def paired(programs, args, small):
    """Each program's seconds a call in each round, which is long enough to hide its last wait."""
    entrants = {name: entrant(each, *args) for name, each in programs.items()}
    once = min(times[0] for times in race(entrants, rounds=1, calls=1).values())
    calls = 1 if small else max(round(_ROUND_SECONDS / once), 1)
    return race(entrants, rounds=2 if small else 7 if once < 0.5 else 3, calls=calls)


def comparison(fused, programs, args, times):
    """The figures of a step under `jit` and `fuse`, from their compiled programs and times."""
    prepared = fused._prepared_for(tuple(args))
    speeds = [before / after for before, after in zip(times["jit"], times["fuse"])]
    found = {"applied": [n for n in prepared.rewritten.passes_that("applied") if n != "donate"]}
    found |= {"speed": statistics.median(speeds), "least": min(speeds), "most": max(speeds)}
    jaxprs = {"jit": fused._jit.call(tuple(args), {}).program.jaxpr, "fuse": prepared.program.jaxpr}
    for name, program in programs.items():
        figures = read_figures(program)
        estimate = estimate_in(prepared.context, inline_calls(jaxprs[name]), {})
        found[f"{name}_ms"] = 1e3 * statistics.median(times[name])
        found[f"{name}_estimated_ms"] = 1e3 * estimate.seconds
        found[f"{name}_mib"] = figures.peak_bytes / MIB
        found[f"{name}_launches"] = figures.launches
    return found


def _compiled_together(cases, small):
    """Compiling takes most of the time, so all of it is done at once, before the first timing."""
    compile_ = lambda step, args: step.lower(*args).compile()

    def measure(fused, args, pending):
        programs = {name: each.result() for name, each in pending.items()}
        times = paired(programs, drawn(args), small)
        return comparison(fused, programs, args, times)

    found = []
    with ThreadPoolExecutor(_COMPILERS) as pool:
        for name, (build, limits) in cases.items():
            step, *args = build()
            baseline = pool.submit(compile_, jit(step), args)
            for limit in limits:
                fused = fuse(step, memory_limit=limit)
                pending = {"jit": baseline, "fuse": pool.submit(compile_, fused, args)}
                title = f"{name}, {limit}" if limit else name
                found.append((title, functools.partial(measure, fused, args, pending)))
    return found


def _tiny():
    return workloads.gpt(64, 1, 256, (2, 8), abstract=True)


def by_default(small):
    builders = {"gpt": _tiny} if small else BY_DEFAULT
    return _compiled_together({name: (each, [None]) for name, each in builders.items()}, small)


def under_limits(small):
    return _compiled_together({"gpt": (_tiny, ["1GiB"])} if small else UNDER_LIMITS, small)
