import dataclasses

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same, compiler_that_refuses, normal
from jax.extend.core import Primitive

import jaxfuse
from jaxfuse.cost.compiled import peak_bytes
from jaxfuse.tuning import PassList, Row, choose


def step(params, x):
    grads = jax.grad(lambda p: jax.nn.logsumexp(x @ p["w"], -1).mean())(params)
    return jax.tree.map(jnp.subtract, params, grads)


@dataclasses.dataclass(frozen=True)
class Wrong:
    def run(self, jaxpr, context):
        return jax.make_jaxpr(lambda w, x: [w])(*jaxpr.in_avals)


@dataclasses.dataclass(frozen=True)
class Failing:
    def run(self, jaxpr, context):
        raise MemoryError("out of memory")


@dataclasses.dataclass(frozen=True)
class Unlowerable:
    def run(self, jaxpr, context):
        unknown = Primitive("unknown")
        unknown.def_abstract_eval(lambda w: w)
        return jax.make_jaxpr(lambda w, x: [unknown.bind(w)])(*jaxpr.in_avals)


def test_times_distinct_candidates_and_leaves_the_arguments(capsys):
    args = {"w": normal(4, 64)}, normal(8, 4)
    result = jaxfuse.tune(jaxfuse.fuse(step, donate=True), *args)
    names = [row.name for row in result.rows]
    assert names[:2] == ["jit", "defaults"] and "TileRows(tiles=2)" in names
    assert "no TileRows" not in names
    assert all(row.times and row.peak_bytes for row in result.rows)
    assert "<- best" in str(result) and "timing" in capsys.readouterr().err
    assert eval(repr(result.passes)) == list(result.passes)
    assert_same(jaxfuse.fuse(step, passes=result.passes)(*args), step(*args))


@pytest.mark.parametrize(
    ("broken", "note"),
    [
        (Wrong(), "wrong: result['w']"),
        (Failing(), "out of memory"),
        (Unlowerable(), "failed: MLIR"),
    ],
)
def test_a_wrong_or_failing_candidate_is_a_row(broken, note):
    result = jaxfuse.tune(step, {"w": normal(4, 64)}, normal(8, 4), passes=[broken])
    assert note in result.rows[1].error and note in str(result)
    assert result.passes == () and len(result.rows) == 2


def test_a_candidate_that_fails_while_it_is_timed_is_a_row(monkeypatch):
    def time_or_fail(fused, args, calls):
        if fused._options["passes"]:
            raise MemoryError("out of memory")
        return 1.0

    monkeypatch.setattr("jaxfuse.tuning._time", time_or_fail)
    result = jaxfuse.tune(step, {"w": normal(4, 64)}, normal(8, 4), passes=[jaxfuse.TileRows(2)])
    assert "out of memory" in result.rows[1].error and result.passes == ()


def test_a_gain_within_the_noise_does_not_displace_the_defaults():
    rows = lambda *times: [Row("", PassList(), list(each)) for each in times]
    assert choose(rows([9, 10, 11], [8, 10.5, 13]), default=1) == 1
    assert choose(rows([9.9] * 3, [10] * 3), default=1) == 1
    assert choose(rows([5, 6, 7], [9, 10, 11]), default=1) == 0


def test_passes_print_as_code():
    passes = PassList(
        [jaxfuse.CoalesceCollectives(1024, jnp.bfloat16), jaxfuse.ChainUpdates("early")]
    )
    assert repr(passes) == (
        "[jaxfuse.CoalesceCollectives(bucket_bytes=1024, wire_dtype='bfloat16'), "
        "jaxfuse.ChainUpdates(order='early')]"
    )


def test_needs_arrays():
    with pytest.raises(TypeError, match="not shapes"):
        jaxfuse.tune(jnp.sin, jax.ShapeDtypeStruct((3,), jnp.float32))


@dataclasses.dataclass(frozen=True)
class Replaced:
    by: object

    def run(self, jaxpr, context):
        return jax.make_jaxpr(lambda *args: [self.by(*args)])(*jaxpr.in_avals)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (lambda w, x: 1e-6 * x @ w, lambda w, x: jnp.zeros_like(w)),
        (lambda w, x: 1e-30 * x @ w, lambda w, x: 1.01e-30 * x @ w),
        (lambda w, x: w - 1e-5 * jnp.tanh(x @ w), lambda w, x: w),
    ],
    ids=["small gradient", "tiny gradient", "small update"],
)
def test_rejects_wrong_small_values(right, wrong):
    result = jaxfuse.tune(right, normal(8, 8), normal(8, 8, seed=1), passes=[Replaced(wrong)])
    assert result.rows[1].error.startswith("wrong") and result.passes == ()


def test_accepts_rounding_in_a_leaf_that_is_zero_but_for_it():
    centred = lambda x: (x - x.mean(0)).sum(0)
    reordered = Replaced(lambda x: x.sum(0) - len(x) * x.mean(0))
    assert not jaxfuse.tune(centred, normal(12, 32), passes=[reordered]).rows[1].error


def test_checks_what_a_candidate_writes_to_refs():
    def add(ref, by=1):
        ref[...] += by

    class AddsTwo:
        def run(self, jaxpr, context):
            return jax.make_jaxpr(lambda ref: add(ref, 2))(*jaxpr.in_avals)

    result = jaxfuse.tune(add, jax.new_ref(normal(4)), passes=[AddsTwo()])
    assert "wrong: result['refs']" in result.rows[1].error


def test_takes_a_fused_method():
    class Model:
        @jaxfuse.fuse(static_argnums=0, memory_limit="1GB", passes=())
        def step(self, x):
            return x + 1

    assert all(row.times for row in jaxfuse.tune(Model().step, normal(4)).rows)


def test_goes_on_if_the_compiler_refuses_the_plain_step():
    step = jax.grad(lambda w, x: jnp.tanh(x @ w).sum())
    args = normal(4, 256), normal(256, 4)
    with compiler_that_refuses(peak_bytes(jax.jit(step).lower(*args).compile()) // 2):
        result = jaxfuse.tune(step, *args, passes=[jaxfuse.TileRows()])
    assert "RESOURCE_EXHAUSTED" in result.rows[0].error and "RESOURCE_EXHAUSTED" in str(result)
    assert result.best.times and result.passes[0].tiles
