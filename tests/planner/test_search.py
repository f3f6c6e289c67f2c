import dataclasses
import itertools
import re

import jax
import jax.numpy as jnp
import pytest
from helpers import count, messages, normal
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jaxfuse
from benchmarks import workloads
from jaxfuse.cost.target import CPU


def shaped(*shape, sharding=None):
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)


def stacked_layers(rows):
    """Both the stacked gradients and the residuals are large."""
    step, state, _ = workloads.scanned(width=512, depth=16)
    return step, state, shaped(rows, 512)


@pytest.mark.parametrize("rows", [64, 2048])
def test_the_order_of_the_default_passes_does_not_matter(rows):
    step, *args = stacked_layers(rows)
    some = jaxfuse.TileRows(), jaxfuse.ChainUpdates(), jaxfuse.ReleaseBuffers()
    steps = [
        jaxfuse.fuse(step, passes=p, donate=True, strict=True) for p in itertools.permutations(some)
    ]
    assert len({str(each.trace(*args).jaxpr) for each in steps}) == 1
    if CPU.compiler.keeps_fences or rows > 64:  # Otherwise no pass can gain.
        assert messages(steps[0], *args, kind="applied").count("\n")


def test_forced_passes_and_a_users_own_keep_their_order():
    seen = []

    @dataclasses.dataclass(frozen=True)
    class Watching:
        def run(self, jaxpr, context):
            seen.append(sum(eqn.primitive.name == "scan" for eqn in jaxpr.eqns))
            return jaxpr

    passes = [Watching(), jaxfuse.ReleaseBuffers(), jaxfuse.TileRows(2), Watching()]
    jaxfuse.fuse(lambda x: jnp.tanh(x @ normal(4, 64)).sum(), passes=passes).trace(normal(8, 4))
    assert seen == [0, 1]


def test_a_subclass_with_a_run_of_its_own_is_run():
    class Counting(jaxfuse.TileRows):
        def run(self, jaxpr, context):
            context.applied("mine ran")
            return super().run(jaxpr, context)

    fused = jaxfuse.fuse(lambda x: jnp.tanh(x @ normal(4, 64)).sum(), passes=[Counting(2)])
    applied = messages(fused, normal(8, 4), kind="applied")
    assert "mine ran" in applied and "in 2 tiles" in applied


def entries(report, name):
    [section] = [each for each in report.to_dict()["passes"] if each["name"] == name]
    return "\n".join(entry["message"] for entry in section["entries"])


def test_the_report_gives_the_estimated_gain():
    step, *args = workloads.gpt(depth=0, abstract=True)
    report = jaxfuse.fuse(step, passes=[jaxfuse.TileRows()], strict=True).explain(*args)
    time, peak = re.search(
        r"([\d.]+)x the time, in ([\d.]+)x", entries(report, "TileRows")
    ).groups()
    sides = report.to_dict()
    assert float(time) < 1
    assert float(peak) == pytest.approx(
        sides["fuse"]["peak_bytes"] / sides["jit"]["peak_bytes"], abs=0.15
    )


def tensor_parallel():
    """Tiles need the weights whole on each device, and these outweigh the rows."""
    mesh = jax.make_mesh((2, 4), ("d", "m"), (AxisType.Auto,) * 2)
    placed = lambda *spec: NamedSharding(mesh, P(*spec))
    step = jax.grad(lambda w, x: jax.nn.logsumexp(x @ w, -1).mean())
    return (
        step,
        shaped(2048, 65536, sharding=placed(None, "m")),
        shaped(4096, 2048, sharding=placed("d")),
    )


def test_a_forced_rewrite_that_raises_the_peak_is_not_called_a_saving():
    step, *args = tensor_parallel()
    report = jaxfuse.fuse(step, passes=[jaxfuse.TileRows(8)], strict=True).explain(*args)
    assert report.to_dict()["fuse"]["peak_bytes"] > report.to_dict()["jit"]["peak_bytes"]
    assert "No memory is saved" in entries(report, "TileRows")


def test_by_default_that_rewrite_is_left_out():
    step, *args = tensor_parallel()
    assert not count(jaxfuse.fuse(step, strict=True), *args, name="scan")


def solver(w, x):
    """Each row takes its own number of steps, as in an adaptive solver."""
    advance = lambda state: (state[0] + 0.1, state[1] + jnp.tanh(state[1] @ w) @ w.T)
    return jax.vmap(lambda row: lax.while_loop(lambda s: s[0] < s[1][0], advance, (0.0, row))[1])(x)


def test_the_default_does_not_tile_a_loop_of_unknown_length():
    args = shaped(16, 16384), shaped(8192, 16)
    fused = jaxfuse.fuse(solver, strict=True)
    assert fused.lower(*args).as_text() == jax.jit(solver).lower(*args).as_text()
    assert "unknown length" in messages(fused, *args, kind="declined")


def test_each_predicate_that_is_left_is_reported():
    def fun(xs, w, flags):
        gated = lambda flag: sum(jnp.where(flag, x @ w, 0).max(1).sum() for x in xs)
        return [gated(flag) for flag in flags]

    args = [shaped(4096, 1024)] * 8, shaped(1024, 32768), [True] * 10
    jaxfuse.SelectToCond().run(jax.make_jaxpr(fun)(*args), context := jaxfuse.Context("gpu"))
    assert [each.kind for each in context.findings] == ["declined"] * 10


def test_a_gain_is_credited_to_the_pass_that_made_it():
    passes = [jaxfuse.TileRows(), jaxfuse.TileRows(4)]
    fused = jaxfuse.fuse(lambda x: jnp.tanh(x @ normal(4, 64)).sum(), passes=passes)
    sections = fused.explain(normal(8, 4)).to_dict()["passes"]
    assert ["estimated to take" in str(each) for each in sections] == [False, True]


def test_a_pass_of_ones_own_may_run_a_built_in_one_on_a_body():
    class OnBodies:
        def run(self, jaxpr, context):
            [loop] = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "scan"]
            jaxfuse.TileRows(2).run(loop.params["jaxpr"], context)
            return jaxpr

    def step(state):
        trip = lambda x, _: (jnp.tanh(x @ x.T) @ x, None)
        return [*(2 * each for each in state[:-1]), lax.scan(trip, state[-1], length=2)[0]]

    fused = jaxfuse.fuse(step, passes=[OnBodies()], donate=True, strict=True)
    assert "tiles" in messages(fused, [shaped(16, 4)] * 4, kind="applied")


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_many_small_reductions_leave_their_loop_on_any_target(mesh, platform):
    def step(totals, xs):
        add = lambda totals, x: (
            [total + lax.pmean(x * n, "d") for n, total in enumerate(totals)],
            None,
        )
        return lax.scan(add, [jnp.zeros_like(total) for total in totals], xs)[0]

    mapped = jax.shard_map(step, mesh=mesh, in_specs=(P(), P(None, "d")), out_specs=P())
    jaxpr = jax.make_jaxpr(mapped)([shaped(8)] * 50, shaped(4, 32))
    assert jaxfuse.CoalesceCollectives().run(jaxpr, jaxfuse.Context(platform)) is not jaxpr
