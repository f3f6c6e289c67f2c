"""Training under both decorators, a step of each in turn, and showing the result."""

import statistics
import time
from collections import defaultdict
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

import jaxfuse
from jaxfuse.arguments import format_bytes
from jaxfuse.demo.model import initial_state, train_step
from jaxfuse.demo.text import VOCABULARY, Corpus
from jaxfuse.report.text import table
from jaxfuse.tolerance import tolerance


def compare(corpus: Corpus, steps: int) -> str | None:
    """Returns how the losses disagree, if they do."""
    trainers: dict[str, Any] = {
        "jit": jax.jit(train_step, donate_argnums=0),
        "fuse": jaxfuse.flax.train_step(train_step, donate=True),
    }
    print(f"Training on {corpus.name}: {len(corpus.tokens):,} tokens, vocabulary {VOCABULARY:,}")
    print("Compiling...", flush=True)
    states = {name: initial_state() for name in trainers}
    first = next(corpus.batches())
    report = trainers["fuse"].explain(states["fuse"], first)
    trainers["jit"] = trainers["jit"].lower(states["jit"], first).compile()

    losses, seconds = defaultdict(list), defaultdict(list)
    progress = tqdm(range(steps), "Training", unit="step")
    for _, batch in zip(progress, corpus.batches()):
        for name, step in trainers.items():
            start = time.perf_counter()
            states[name], loss = jax.block_until_ready(step(states[name], batch))
            seconds[name].append(time.perf_counter() - start)
            losses[name].append(float(loss))
        progress.set_postfix({name: f"{each[-1]:.4f}" for name, each in losses.items()})

    times = [statistics.median(seconds[name]) for name in trainers]
    peaks = [report.to_dict()[name]["peak_bytes"] for name in trainers]
    rows = [
        ("", *trainers, ""),
        ("first loss", *(f"{losses[name][0]:.5f}" for name in trainers), ""),
        ("last loss", *(f"{losses[name][-1]:.5f}" for name in trainers), ""),
        ("step time", *(f"{each * 1e3:.0f} ms" for each in times), f"{times[1] / times[0]:.2f}x"),
        ("peak memory", *map(format_bytes, peaks), f"{peaks[1] / peaks[0]:.2f}x"),
    ]
    print("", *table(rows), "", report, sep="\n")
    return disagreement(losses["fuse"], losses["jit"])


def disagreement(fused: list[float], plain: list[float]) -> str | None:
    """The tolerance is that of one step, and each step starts from what the last one left."""
    for step, (ours, theirs) in enumerate(zip(fused, plain), 1):
        if not abs(ours - theirs) <= step * tolerance(np.float32) * abs(theirs):
            return f"the losses disagree at step {step}: {theirs} under jit, {ours} under fuse"
    return None
