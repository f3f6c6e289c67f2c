from itertools import pairwise

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import count, equations, findings, import_nnx, matches_jit, messages, normal
from jax import lax

import jaxfuse
from benchmarks import workloads
from jaxfuse import ChainUpdates, _jax
from jaxfuse.ir import Graph

EARLY, AFTER = [ChainUpdates("early")], [ChainUpdates("after_backward")]
CLIPPED = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1))
X = normal(6, 4)


def unrolled_loss(params, x):
    for w in params:
        x = jnp.tanh(x @ w)
    return (x**2).mean()


def layers(depth=4):
    return [normal(4, 4, seed=seed) for seed in range(depth)]


def scanned_loss(params, x, wrap=lambda f: f):
    layer = wrap(lambda x, w: (workloads.residual_mlp(x, w), None))
    return (lax.scan(layer, x, params)[0] ** 2).mean()


def stacks():
    return {"up": normal(3, 4, 8) / 2, "down": normal(3, 8, 4) / 2}


def runs_in_loop(step, *args, updates):
    fused = matches_jit(step, *args, passes=EARLY)
    assert f"{updates} stacked updates run inside" in messages(fused, *args, kind="applied")
    return fused


def test_after_backward_chains_the_updates_in_gradient_order():
    step, *args = workloads.training(unrolled_loss, layers(), X)
    graph = Graph(matches_jit(step, *args, passes=AFTER).trace(*args).jaxpr)
    backward = {i for i, eqn in enumerate(graph.eqns) if _jax.is_backward(eqn)}
    first_barrier = next(i for i, e in enumerate(graph.eqns) if "barrier" in str(e))
    assert backward < graph.ancestors([first_barrier])
    updated = [graph.producer[var] for var in graph.outvars[:4]]
    assert updated == sorted(updated, reverse=True)
    assert all(later in graph.ancestors([earlier]) for earlier, later in pairwise(updated))


def test_early_has_the_backward_pass_wait_for_each_update():
    step, *args = workloads.training(unrolled_loss, layers(), X)
    graph = Graph(matches_jit(step, *args, passes=EARLY).trace(*args).jaxpr)
    last_product = max(i for i, e in enumerate(graph.eqns) if e.primitive.name == "dot_general")
    assert graph.producer[graph.outvars[3]] in graph.ancestors([last_product])


@pytest.mark.parametrize("passes", [EARLY, AFTER])
def test_a_tied_weight_and_a_logged_norm(passes):
    def step(params, x):
        grads = jax.grad(lambda p: unrolled_loss([*p, p[-1], p[0]], x))(params)
        return [w - g for w, g in zip(params, grads)], optax.tree.norm(grads)

    fused = matches_jit(step, layers(), X, passes=passes)
    assert count(fused, layers(), X, name="optimization_barrier")


@pytest.mark.parametrize("passes", [EARLY, AFTER])
@pytest.mark.parametrize(("depth", "tx"), [(1, optax.sgd(0.1)), (4, CLIPPED)])
def test_one_unit_is_left_as_it_is(passes, depth, tx):
    step, *args = workloads.training(unrolled_loss, layers(depth), X, tx)
    fused = matches_jit(step, *args, passes=passes)
    assert fused.lower(*args).as_text() == jax.jit(step).lower(*args).as_text()
    assert ("depend on each other" in messages(fused, *args, kind="declined")) == (depth > 1)
    step, *args = workloads.training(unrolled_loss, layers(), X, optax.sgd(0.1))
    twin = jaxfuse.fuse(step, passes=passes, strict=True)
    assert count(twin, *args, name="optimization_barrier")


OPTIMIZERS = {
    "adamw": optax.adamw(optax.linear_schedule(0.1, 0, 10)),
    "momentum": optax.sgd(0.1, 0.9),
    "lion": optax.lion(0.1),
    "accumulating": optax.MultiSteps(optax.adam(0.1), 2),
}


@pytest.mark.parametrize("tx", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_stacked_updates_move_into_the_loop(tx):
    step, state, x = workloads.training(scanned_loss, stacks(), X, tx)
    runs_in_loop(step, jax.jit(step)(state, x), x, updates=2)


def test_with_remat_and_logged_norms():
    def step(params, x):
        grads = jax.grad(scanned_loss)(params, x, jax.checkpoint)
        params = jax.tree.map(jnp.subtract, params, grads)
        return params, optax.tree.norm(grads), optax.tree.norm(params)

    fused = runs_in_loop(step, stacks(), X, updates=2)
    assert all(scope.within("scan") for _, scope in equations(fused, stacks(), X, name="sub"))


@pytest.mark.parametrize("axis", [0, 1])
def test_linen_scan_on_any_axis(axis):
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + jnp.tanh(nn.Dense(4)(x)), None

    model = nn.scan(Layer, variable_axes={"params": axis}, split_rngs={"params": True}, length=3)()
    loss = lambda params, x: (model.apply(params, x, None)[0] ** 2).mean()
    runs_in_loop(*workloads.training(loss, model.init(jax.random.key(0), X, None), X), updates=2)


def test_nnx_scan():
    nnx = import_nnx()
    stacked = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))
    graph, params = nnx.split(stacked(jax.random.split(jax.random.key(0), 3)))
    forward = nnx.scan(
        lambda x, layer: jnp.tanh(layer(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
    )
    loss = lambda params, x: (forward(x, nnx.merge(graph, params)) ** 2).mean()
    runs_in_loop(*workloads.training(loss, params, X), updates=2)


def test_inside_a_loop_over_steps():
    step, state, x = workloads.training(scanned_loss, stacks(), X)
    runs_in_loop(lambda s, x: lax.fori_loop(0, 3, lambda _, s: step(s, x), s), state, x, updates=2)


def clipped(params, grads):
    return jax.tree.map(lambda w, g: w - g / optax.tree.norm(grads), params, grads)


def if_finite(params, grads):
    finite = jnp.stack([jnp.isfinite(g).all() for g in grads.values()]).all()
    return jax.tree.map(lambda w, g: jnp.where(finite, w - g, w), params, grads)


def across_layers(params, grads):
    return jax.tree.map(lambda w, g: w - jnp.cumsum(g, 0), params, grads)


@pytest.mark.parametrize(
    ("update", "blocker"),
    [(clipped, "reduce_sum"), (if_finite, "reduce_and"), (across_layers, "cumsum")],
)
def test_a_blocker_leaves_the_program_and_is_named(update, blocker):
    with_update = lambda update: lambda w, x: update(w, jax.grad(scanned_loss)(w, x))
    fused = matches_jit(step := with_update(update), stacks(), X, passes=EARLY)
    assert fused.lower(stacks(), X).as_text() == jax.jit(step).lower(stacks(), X).as_text()
    first = findings(fused, stacks(), X, kind="declined")[0]
    assert blocker in first.message
    assert first.line == (__file__, update.__code__.co_firstlineno + 1)
    twin = jaxfuse.fuse(with_update(optax.tree.sub), passes=EARLY, strict=True)
    assert "2 stacked updates run inside" in messages(twin, stacks(), X, kind="applied")


def test_a_stack_that_is_also_read_before_the_loop_waits_for_that_gradient():
    loss = lambda params, x: scanned_loss(params, x @ params["up"][0, :, :4])
    step, *args = workloads.training(loss, stacks(), X)
    runs_in_loop(step, *args, updates=1)


def test_by_default_scanned_gradients_take_no_memory_where_xla_allows():
    step, *args = workloads.scanned()
    steps = jaxfuse.fuse(step, donate=True, strict=True), jax.jit(step, donate_argnums=0)
    ours, theirs = (
        each.lower(*args).compile().memory_analysis().temp_size_in_bytes for each in steps
    )
    assert ours <= (0.25 if _jax.CPU_KEEPS_BARRIERS else 1.02) * theirs


def test_bad_order():
    with pytest.raises(ValueError, match="order must be one of"):
        ChainUpdates("late")
