"""The targets of `SkipMasked`, against the fix by hand and against the other default passes."""

import functools
import math
import statistics

import jaxfuse
from benchmarks.against_experts import compiled_gib, full_size, peak_and_sent
from benchmarks.experts import llm_by_hand, masked
from benchmarks.measure import Result, compared, entrant, figures, fuse, jit, race, timed
from benchmarks.published import training
from benchmarks.published.models import bert_loss
from benchmarks.targets import BENCHMARKS, benchmark, memory
from jaxfuse.ir import control, walk

OTHERS = [each for each in jaxfuse.default_passes() if each != jaxfuse.SkipMasked()]


def against_hand(build, slowdown, rounds=9, calls=1):
    step, *args = build()
    ours, without = fuse(step), fuse(step, passes=OTHERS)
    pair = entrant(jit(build(by_hand=True)[0]), *args), entrant(ours, *args)
    yield timed(*pair, f"<= {slowdown}x", rounds, calls, "ms, to that by hand")
    yield timed(entrant(jit(step), *args), pair[1], ">= 1x", 2, 1)
    peaks = memory(figures(without, *args), figures(ours, *args), peak="<= 1x")
    yield from (each.of("to that without") for each in peaks)
    if build is not masked.dense_experts:  # Its own router keeps a quarter.
        _, *args = build(kept=1)
        pair = entrant(without, *args), entrant(ours, *args)
        yield timed(*pair, "<= 1.05x", rounds, 1, "all kept: ms, to that without")


for each in masked.masked_tokens, masked.completions, masked.dense_experts:
    BENCHMARKS[each.__name__] = functools.partial(against_hand, each, 1.25)
BENCHMARKS["rare_branch"] = functools.partial(against_hand, masked.rare_branch, 2, 5, 20)


@benchmark
def published_masked_bert():
    step, state, batch = training("bert")
    by_hand = training("bert", loss=functools.partial(bert_loss, gathered=320))[0]
    steps = {
        "without": fuse(step, passes=OTHERS),
        "ours": fuse(step),
        "hand": fuse(by_hand, passes=OTHERS),
    }
    times = race({name: entrant(each, state, batch) for name, each in steps.items()}, 9, 1)
    without, ours, hand = (1e3 * statistics.median(each) for each in times.values())
    gain = (without - ours) / (without - hand)
    yield Result("ms, and the share of the gain by hand", without, ours, gain, ">= 0.67x")
    yield compared("ms, to that by hand", hand, ours, "<= 1.25x")


def share_of_the_head(jaxpr, vocabulary, kept):
    """Of the head's rows, those that each device runs if it keeps this share."""
    for eqn, scope in walk(jaxpr):
        if eqn.primitive.name == "dot_general" and vocabulary in eqn.outvars[0].aval.shape:
            for around in reversed(scope.parents):
                if around.primitive.name == "while":
                    most = control(around).most_trips
                    return math.ceil(kept * most) / most
                if around.primitive.name == "cond":
                    loops = [
                        e for b in around.params["branches"] for e in b.eqns if "length" in e.params
                    ]
                    lengths = [each.params["length"] for each in loops]
                    return min(n for n in lengths if n >= kept * max(lengths)) / max(lengths)
    return 1


def h100_head(name):
    step, *args = full_size(name)
    ours = fuse(step)
    vocabulary = args[0]["params"]["head"].shape[1]
    share = share_of_the_head(ours.trace(*args).jaxpr, vocabulary, 1 / 3)
    yield compared("the head's rows, with a third kept", 1, share, "<= 0.5x")
    peaks, sent = zip(peak_and_sent(name), compiled_gib(ours, *args))
    yield compared("peak GiB", *peaks, "<= 1x")
    if sent[0]:
        yield compared("GiB sent", *sent, "<= 1x")


for name in llm_by_hand.BY_HAND:
    BENCHMARKS[f"h100_masked_{name}"] = functools.partial(h100_head, name)
