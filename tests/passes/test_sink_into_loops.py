import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same, equations, import_nnx, matches_jit, messages, normal
from jax import lax

import jaxfuse
from benchmarks import workloads
from benchmarks.experts import patterns

ALWAYS = [jaxfuse.SinkIntoLoops("always")]
ARGS = normal(3, 8, 8) / 3, normal(4, 8)


def through(prepare, layer=lambda x, w: (jnp.tanh(x @ w), None), **options):
    return lambda ws, x: (lax.scan(layer, x, prepare(ws), **options)[0] ** 2).sum()


def sinking(fun):
    return jaxfuse.fuse(fun, passes=ALWAYS, strict=True)


def on_whole_stacks(fused, *args, name):
    found = equations(fused, *args, name=name)
    return sum(eqn.outvars[0].aval.ndim == 3 and not scope.parents for eqn, scope in found)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_cast_and_its_transpose_move_into_the_loops(reverse):
    def layer(x, w):
        return jnp.tanh(jnp.dot(x, w, preferred_element_type=jnp.float32)), None

    grad = jax.grad(through(lambda ws: ws.astype(jnp.float16), layer, reverse=reverse))
    fused = matches_jit(grad, *ARGS, passes=ALWAYS)
    assert not on_whole_stacks(fused, *ARGS, name="convert_element_type")


def test_a_chain_with_scalars_rows_and_other_stacks():
    prepare = lambda ws: jnp.tanh(ws * ws[0, 0, 0] + ws[:1, :1]) * jnp.arange(3.0)[:, None, None]
    fused = matches_jit(through(prepare), *ARGS, passes=ALWAYS)
    assert not any(on_whole_stacks(fused, *ARGS, name=name) for name in ("tanh", "mul", "add"))


def test_a_gradient_taken_outside():
    fun = through(lambda ws: jnp.sin(ws) * 2)
    assert_same(*(jax.grad(f)(*ARGS) for f in (sinking(fun), fun)))
    [(_, scope)] = equations(jax.jit(sinking(fun)), *ARGS, name="sin")
    assert scope.within("scan")


def test_a_stack_that_is_also_read_whole_stays():
    fun = lambda ws, x: through(lambda ws: ws)(made := jnp.sin(ws), x) + made.sum()
    assert on_whole_stacks(matches_jit(fun, *ARGS, passes=ALWAYS), *ARGS, name="sin") == 1
    assert on_whole_stacks(sinking(through(jnp.sin)), *ARGS, name="sin") == 0


@pytest.mark.parametrize(("output", "copies"), [(lambda w: w, True), (lax.stop_gradient, False)])
def test_a_restacked_input_is_that_input(output, copies):
    layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), output(w)))
    fun = lambda ws, x: lax.scan(layer, x, ws)
    fused = matches_jit(fun, *ARGS, passes=ALWAYS)
    assert ("restacks" in messages(fused, *ARGS, kind="applied")) == copies


@pytest.mark.parametrize("name", ["stacked_cast", "stacked_copy"])
def test_updates_follow_into_the_loop_on_a_gpu(name, h100s):
    import_nnx()
    step, *args = getattr(patterns, name)()
    args = workloads.place(args, h100s())
    fused = jaxfuse.fuse(step, donate=True, strict=True)
    assert "inside the backward loop" in messages(fused, *args, kind="applied")
    assert fused.lower(*args).compile().memory_analysis().temp_size_in_bytes < 260 * 2**20


SHUFFLES = {
    "indexed": lambda data, order: data[order].reshape(3, 4, 8),
    "taken": lambda data, order: jnp.take(data, order.reshape(3, 4), 0).astype(jnp.bfloat16),
    "columns": lambda data, order: jnp.take(data.T, order, 1).reshape(8, 3, 4).transpose(1, 2, 0),
}


@pytest.mark.parametrize("name", SHUFFLES)
def test_a_shuffle_is_gathered_a_minibatch_at_a_time(name):
    def epoch(w, data, order):
        learn = lambda w, rows: (w - 0.1 * rows.T @ jnp.tanh(rows @ w), rows.sum())
        return lax.scan(learn, w, SHUFFLES[name](data, order), reverse=name == "taken")

    args = normal(8, 2), normal(20, 8), jnp.arange(12) * 7 % 20 - 1
    [(gather, scope)] = equations(matches_jit(epoch, *args, passes=ALWAYS), *args, name="gather")
    assert scope.within("scan") and gather.outvars[0].aval.size == 4 * 8


def test_a_gather_whose_indices_are_empty_stays():
    def fun(data, ids):
        rows = lax.gather(data, ids, lax.GatherDimensionNumbers((1,), (0,), ()), (1, 8))
        return lax.scan(lambda total, row: (total + row.sum(), None), 0.0, rows)[0]

    matches_jit(fun, normal(5, 8), jnp.zeros((3, 0), int), passes=ALWAYS)
