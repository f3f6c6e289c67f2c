"""A decision is data: a plan travels as JSON, and a new rewrite needs no edit to the planner."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from helpers import count, matches_jit, messages, normal
from jax import lax

import jaxfuse
from benchmarks import workloads
from benchmarks.experts import patterns
from jaxfuse.cost.compiled import peak_bytes, read_figures
from jaxfuse.cost.model import Estimate
from jaxfuse.ir import Graph
from jaxfuse.passes.base import WithPolicy
from jaxfuse.planner.plan import Plan, apply
from jaxfuse.transforms.actions import Action
from jaxfuse.transforms.splicing import Edit


def normalised_layers():
    def loss(weights, x):
        for w in weights:
            x += jax.nn.softmax(jnp.sin(x @ w - (x @ w).mean(0))) @ w.T
        return (x**2).mean()

    return jax.grad(loss), [normal(16, 64, seed=seed) for seed in range(4)], normal(512, 16)


STEPS = {
    "tiles": (lambda: workloads.gpt(depth=0, abstract=True), {"donate": True}),
    "regions": (patterns.contrastive, {"donate": True}),
    "updates": (lambda: workloads.scanned(width=512, depth=16), {"donate": True}),
    "scatters": (patterns.embedding, {"donate": True}),
    "recomputed": (normalised_layers, {"memory_limit": "700 KB"}),
}


def replay(plans):
    """The StableHLO of each step under its plan, where nothing can be estimated or searched for."""
    for name, plan in plans.items():
        (step, *args), options = STEPS[name][0](), STEPS[name][1]

        class Replaying:
            def run(self, jaxpr, context, plan=plan):
                return apply(Plan.from_json(plan), jaxpr, context).jaxpr

        fused = jaxfuse.fuse(step, passes=[Replaying()], strict=True, donate="donate" in options)
        with mock.patch.object(Estimate, "__init__", side_effect=AssertionError("an estimate")):
            yield fused.lower(*args).as_text()


@pytest.mark.slow
def test_a_plan_as_json_gives_the_same_program_in_a_new_process_with_no_estimate():
    plans, texts = {}, []
    for name, (build, options) in STEPS.items():
        step, *args = build()
        fused = jaxfuse.fuse(step, strict=True, **options)
        plans[name] = fused._prepared_for((*args,)).rewritten.plan.to_json()
        texts.append(fused.lower(*args).as_text())
    assert sum(bool(json.loads(each)["actions"]) for each in plans.values()) >= len(STEPS) - 1
    tests = Path(__file__).parents[1]
    env = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": f"{tests}{os.pathsep}{tests.parent}"}
    command = [sys.executable, __file__, json.dumps(plans)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == texts


@dataclasses.dataclass(frozen=True)
class SumFirst(Action):
    """`(a @ b).sum(1)` becomes `a @ b.sum(1)`."""

    position: int

    name, aim = "summing first", "memory"

    def apply(self, jaxpr, context):
        graph = Graph(jaxpr)
        if not (product := summed_product(graph, self.position)):
            return jaxpr
        edit, total = Edit(graph), jaxpr.eqns[self.position]
        edit.replace({self.position}, lambda a, b: [a @ b.sum(1)], product.invars, total.outvars)
        context.applied("a sum is taken before its product", total)
        return edit.finish()


def summed_product(graph, position):
    total = graph.eqns[position]
    if total.primitive is lax.reduce_sum_p and total.params["axes"] == (1,):
        for product in (graph.eqns[at] for at in graph.producers(total.invars)):
            if product.params.get("dimension_numbers") == (((1,), (0,)), ((), ())):
                return product


@dataclasses.dataclass(frozen=True)
class SumsFirst(WithPolicy):
    def find(self, jaxpr, context, objective):
        graph = Graph(jaxpr)
        return [SumFirst(at) for at in range(len(jaxpr.eqns)) if summed_product(graph, at)]

    def stronger(self, jaxpr, estimate, aim):
        return self.variants()


# `SimplifyProducts` would do the same.
WITH_THE_NEW = [
    SumsFirst() if isinstance(each, jaxfuse.SimplifyProducts) else each
    for each in jaxfuse.default_passes()
]


def row_sums(a, b):
    return jnp.sort((a @ b).sum(1))


def test_a_new_rewrite_is_chosen_by_default_where_it_pays():
    args, passes = (normal(4096, 8), normal(8, 4096)), WITH_THE_NEW
    fused = matches_jit(row_sums, *args, passes=passes)
    assert "a sum is taken before" in messages(fused, *args, kind="applied")
    assert not count(fused, *args, name="scan")


def test_a_new_rewrite_that_the_default_declines_is_chosen_under_a_limit():
    args, passes = (normal(512, 8), normal(8, 512)), WITH_THE_NEW
    usual = jaxfuse.fuse(row_sums, passes=passes, strict=True)
    assert "summing first would save too little" in messages(usual, *args, kind="declined")
    limited = matches_jit(row_sums, *args, passes=passes, memory_limit="100 KB")
    assert "a sum is taken before" in messages(limited, *args, kind="applied")
    assert not count(limited, *args, name="scan")


@pytest.mark.parametrize("limit", ["1 KB", "400 KB", "600 KB", "least"])
@pytest.mark.slow
def test_any_limit_takes_four_compilations_at_most(limit, caplog):
    step, *args = normalised_layers()
    with jax.log_compiles():
        try:
            jaxfuse.fuse(step, memory_limit=limit, strict=True).lower(*args).compile()
        except jaxfuse.MemoryLimitError as error:
            assert limit != "least" and error.least_peak
    assert 1 <= caplog.text.count("Finished XLA compilation of jit(loss)") <= 4


def test_a_thousandth_of_a_gpus_memory_buys_fewer_launches(h100s):
    step, *args = patterns.muon()
    args = workloads.place(jax.eval_shape(lambda: args), h100s())
    plain = jax.jit(step, donate_argnums=0).lower(*args).compile()
    ours = jaxfuse.fuse(step, donate=True, strict=True).lower(*args).compile()
    assert read_figures(ours).launches <= 160 < read_figures(plain).launches
    assert peak_bytes(ours) <= 1.02 * peak_bytes(plain) + 80 * 2**30 / 1000


if __name__ == "__main__":
    print(json.dumps(list(replay(json.loads(sys.argv[1])))))
