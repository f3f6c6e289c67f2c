"""Generated steps give `jax.jit`'s results under every pass.

To run many: `python tests/test_generated.py COUNT SEED`. Each failure is printed as a `Case`.
"""

import argparse
import collections
import dataclasses
import itertools
import random
from typing import NamedTuple

import conftest  # noqa: F401  (Sets up the devices when this file is run as a script.)
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same
from hypothesis import strategies as st
from interpreter import interpreted
from programs import Program, programs

import jaxfuse
from jaxfuse.passes.recompute import MOST_EFFORT, Recompute

# Each pass, forced, and what a program needs for it to have work.
FORCED = {
    "SelectToCond": (st.just(jaxfuse.SelectToCond("always")), ["gate"]),
    "TileRows": (st.builds(jaxfuse.TileRows, st.integers(2, 4)), [None]),
    "CoalesceCollectives": (
        st.builds(jaxfuse.CoalesceCollectives, st.sampled_from([1024, 64])),
        ["parallel"],
    ),
    "ChainUpdates": (
        st.builds(jaxfuse.ChainUpdates, st.sampled_from(["early", "early", "after_backward"])),
        ["stack", "stack", "gate"],
    ),
    "ReleaseBuffers": (st.just(jaxfuse.ReleaseBuffers("always")), ["branches"]),
    "FuseElementwise": (
        st.just(jaxfuse.FuseElementwise("always", interpret=True, min_ops=4)),
        ["update"],
    ),
    "SafeWhere": (st.just(jaxfuse.SafeWhere()), ["mask"]),
    "Recompute": (st.builds(Recompute, st.sampled_from([MOST_EFFORT, 1, 2.5])), [None, "stack"]),
}
# Collectives and kernels must be compiled.
SLOW = "CoalesceCollectives", "FuseElementwise"
# The cases of each kind in one batch of a long run.
SHARES = dict.fromkeys([*FORCED, "several"], 60) | dict.fromkeys(SLOW, 35) | {"defaults": 10}
FLAGS = list(itertools.product([False, True], repeat=2))


class Case(NamedTuple):
    program: Program
    passes: tuple
    outer: str | None = None
    donate: bool = False


@st.composite
def cases(draw, name):
    """`name` is a pass to force, "several" or "defaults"."""
    if name == "defaults":
        # Large enough for skipping to pay.
        program = dataclasses.replace(draw(programs("gate")), rows=256, width=128, dtype="float32")
        return Case(program, jaxfuse.default_passes(), donate=draw(st.booleans()))
    names = [name]
    if name == "several":
        pool = [each for each in FORCED if each not in SLOW or draw(st.integers(0, 15)) == 7]
        names = draw(st.permutations(pool))[: draw(st.integers(2, 3))]
    passes = tuple(draw(FORCED[each][0]) for each in names)
    feature = draw(st.sampled_from([feature for each in names for feature in FORCED[each][1]]))
    outer = draw(st.sampled_from([None] * 7 + ["grad", "grad", "vmap"]))
    needs_gradient = feature in ("parallel", "update") or not {
        "ChainUpdates",
        "Recompute",
    }.isdisjoint(names)
    trains = outer is None or needs_gradient or draw(st.integers(0, 3)) == 3
    program = draw(programs(feature, trains, differentiable=outer is not None))
    return Case(program, passes, outer, donate=outer is None and draw(st.booleans()))


@dataclasses.dataclass(frozen=True, eq=False)
class Watched:
    """Notes whether a pass changes the program, and shows it the device where `grad` hides it."""

    inner: jaxfuse.Pass
    fired: set
    devices: tuple | None

    def run(self, jaxpr, context):
        context = dataclasses.replace(context, devices=context.devices or self.devices)
        result = self.inner.run(jaxpr, context)
        if result is not jaxpr:
            self.fired.add(type(self.inner).__name__)
        return result


def transformed(step, outer):
    def total(*args):
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(step(*args))) / 4

    def batched(params, x, flags):
        return jax.vmap(step, (None, 0, None))(params, jnp.stack([x, -x]), flags)

    if outer is None:
        return step
    return jax.jit(jax.value_and_grad(total, (0, 1)) if outer == "grad" else batched)


def check(case, compiled=True):
    """Compares results and effects with `jit`'s for each setting of the flags. Says what fired."""
    program, fired, effects = case.program, set(), []

    def record(tag, value):
        jax.debug.callback(lambda _: effects.append(tag), value, ordered=not program.parallel)

    def outcome(function, flags):
        effects.clear()
        results = jax.device_get(function(*program.arguments(flags)))
        jax.effects_barrier()
        # A result is only as precise as the narrowest type on its way.
        results = jax.tree.map(lambda leaf: np.asarray(leaf).astype(program.dtype), results)
        return results, sorted(effects) if program.parallel else list(effects)

    step = program.step(record)
    devices = None if program.parallel else (jax.devices("cpu")[0],)
    passes = [Watched(each, fired, devices) for each in case.passes]
    fused = jaxfuse.fuse(step, passes=passes, donate=case.donate, strict=True)
    fused, plain = (transformed(each, case.outer) for each in (fused, jax.jit(step)))
    example = program.arguments(FLAGS[0])
    rewritten = fused.trace(*example)
    if not fired:
        return fired
    if not compiled and not program.parallel:
        fused, plain = interpreted(rewritten), interpreted(plain.trace(*example))
    for flags in FLAGS if "SelectToCond" in fired or program.parallel else FLAGS[1:2]:
        expected, expected_effects = outcome(plain, flags)
        actual, actual_effects = outcome(fused, flags)
        assert_same(actual, expected)
        assert actual_effects == expected_effects
    return fired


def sample(name, count, seed):
    """Distinct cases, picked from more: Hypothesis follows one with several that are much like it."""
    drawn = {}

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=10 + 3 * count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases(name))
    def collect(case):
        drawn[case] = None

    collect()
    return random.Random(seed).sample(list(drawn), min(count, len(drawn)))


@pytest.mark.parametrize("name", [*FORCED, "several", "defaults"])
def test_generated_steps_match_jit(name):
    wanted, rewritten = 1 if name in (*SLOW, "defaults") else 3, 0
    for case in sample(name, count=12, seed=0):
        print(case)
        rewritten += bool(check(case, compiled=not rewritten))
        if rewritten == wanted:
            return
    pytest.fail(f"only {rewritten} of the programs were rewritten")


def many_cases(seed):
    for batch in itertools.count():
        for name, share in SHARES.items():
            yield from sample(name, share, seed=f"{seed} {batch} {name}")


def main():
    parser = argparse.ArgumentParser(description="Checks many generated steps against jax.jit.")
    parser.add_argument("count", type=int)
    parser.add_argument("seed", type=int)
    parser.add_argument("--compile-every", type=int, default=1, help="interprets the others")
    options, tally = parser.parse_args(), collections.Counter()
    for number, case in enumerate(itertools.islice(many_cases(options.seed), options.count), 1):
        compiled = bool(case.program.parallel) or number % options.compile_every == 0
        try:
            if fired := check(case, compiled):
                tally.update(
                    [*fired, "compiled" if compiled else "interpreted", case.outer or "bare"]
                )
        except Exception as error:
            tally["failed"] += 1
            print(f"{case}\n  {type(error).__name__}: {error!s:.300}", flush=True)
        if number % 50 == 0 or number == options.count:
            print(number, dict(tally), flush=True)
    raise SystemExit(tally["failed"] > 0)


if __name__ == "__main__":
    main()
