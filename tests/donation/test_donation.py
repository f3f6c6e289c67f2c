import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import assert_same, messages, normal, updated_state
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfuse


def fresh(*shape, seed=0):
    return jnp.copy(normal(*shape, seed=seed))


def deleted_by(fun, *args, donate=True, **options):
    """Checks the result against `jit`, and returns which of the arguments' leaves were deleted."""
    expected = jax.jit(fun)(*jax.tree.map(jnp.copy, args))
    fused, before = (
        jaxfuse.fuse(fun, donate=donate, strict=True, **options),
        updated_state(jax.jit(fun), *args),
    )
    assert_same(fused(*args), expected, before=before)
    return jax.tree.map(lambda leaf: leaf.is_deleted(), args)


def gradient(params, x):
    return jax.grad(lambda p: sum(jnp.tanh(x @ w).sum() for w in jax.tree.leaves(p)))(params)


def sgd(params, x):
    return jax.tree.map(lambda w, g: w - 0.1 * g, params, gradient(params, x))


def test_the_default_deletes_nothing():
    assert deleted_by(sgd, {"w": fresh(4, 4)}, fresh(8, 4), donate=False) == ({"w": False}, False)


def test_a_batch_with_a_parameters_shape_is_not_state():
    assert deleted_by(sgd, {"w": fresh(4, 4)}, fresh(4, 4, seed=1)) == ({"w": True}, False)


def test_a_prediction_or_a_loss_does_not_make_its_input_state():
    def step(params, x, beta):
        return sgd(params, x), x @ params["w"], beta * x.sum()

    args = {"w": fresh(4, 4)}, fresh(8, 4), fresh()
    assert deleted_by(step, *args) == ({"w": True}, False, False)


@pytest.mark.parametrize("wrap", [lambda w: w, lambda w: {"w": w}], ids=["bare", "dict"])
def test_parameters_optimizer_and_key_as_separate_arguments(wrap):
    tx = optax.adam(0.1)

    def step(params, opt_state, key, x):
        updates, opt_state = tx.update(gradient(params, x), opt_state)
        return opt_state, jax.random.split(key)[0], optax.apply_updates(params, updates)

    params = wrap(fresh(4, 4))
    *state, batch = deleted_by(step, params, tx.init(params), jax.random.key(0), fresh(8, 4))
    assert all(jax.tree.leaves(state)) and not batch


def test_part_of_an_argument():
    step = lambda both: sgd(both["params"], both["x"])
    [deleted] = deleted_by(step, {"params": [fresh(4, 4)], "x": fresh(8, 4)})
    assert deleted == {"params": [True], "x": False}


def test_two_equal_matches_donate_neither_and_say_so():
    mix, args = (lambda a, b: 0.9 * a + 0.1 * b), (fresh(4), fresh(4, seed=1))
    assert deleted_by(mix, *args) == (False, False)
    assert "which of a and b" in messages(jaxfuse.fuse(mix, donate=True), *args, kind="declined")


LOOPS = {
    "scan": lambda a, b: lax.scan(lambda c, _: ((c[0] * 2, c[1] + 1), None), (a, b), length=3)[0],
    "while": lambda a, b: lax.while_loop(
        lambda c: c[0] < 3, lambda c: (c[0] + 1, (c[1][0] * 2, c[1][1] + 1)), (0, (a, b))
    )[1],
    "cond": lambda a, b: lax.cond(True, lambda a, b: (a * 2, b + 1), lambda *same: same, a, b),
}


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_dependence_is_followed_through_control_flow(loop):
    assert deleted_by(lambda a, b: loop(a, b)[1], fresh(4), fresh(4, seed=1)) == (False, True)


@pytest.mark.usefixtures("private_dispatcher")
def test_the_state_keeps_its_buffers_when_a_metric_comes_first():
    def step(state, x):
        return state["a"] * x, {"a": state["a"] + x, "b": 2 * state["b"]}

    fused = jaxfuse.fuse(step, donate=True)
    state, x = {"a": fresh(64), "b": fresh(64, seed=1)}, fresh(64, seed=2)
    for call in (fused, fused, fused.lower(state, x).compile()):
        before = [leaf.unsafe_buffer_pointer() for leaf in state.values()]
        expected = jax.block_until_ready(step(state, x))
        assert_same(result := call(state, x), expected)
        state = result[1]
        assert [leaf.unsafe_buffer_pointer() for leaf in state.values()] == before


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("warm", [False, True])
def test_one_array_passed_twice(mesh, sharded, warm):
    def step(state, teacher):
        w = state["w"] - 0.1 * (state["w"] - teacher)
        return {"w": w, "average": 0.9 * state["average"] + 0.1 * w}

    new = lambda: jax.device_put(fresh(8), NamedSharding(mesh, P("d"))) if sharded else fresh(8)
    fused = jaxfuse.fuse(step, donate=True)
    expected = step({"w": new(), "average": new()}, new())
    if warm:
        fused({"w": new(), "average": new()}, new())
    w = new()
    assert_same(fused({"w": w, "average": w}, new()), expected)
    teacher = new()
    assert_same(fused({"w": teacher, "average": new()}, teacher), expected)
    assert not teacher.is_deleted()


def test_frozen_and_overwritten_leaves_raise_no_warning():
    def step(state, x):
        return {"w": state["w"] + x, "frozen": state["frozen"], "loss": x.sum()}

    state = {"w": fresh(4), "frozen": fresh(4, seed=1), "loss": fresh()}
    assert deleted_by(step, state, fresh(4, seed=2))[0]["w"]


def test_all_adds_inputs_that_an_output_can_reuse():
    def step(params, x, unusable):
        return sgd(params, x), x @ params["w"] * unusable.sum()

    args = {"w": fresh(4, 4)}, fresh(8, 4), fresh(3)
    assert deleted_by(step, *args, donate="all") == ({"w": True}, True, False)


def test_the_users_own_donation_is_kept():
    assert deleted_by(lambda a, b: a + b, fresh(4), fresh(4, seed=1), donate_argnums=1) == (
        False,
        True,
    )


def test_a_leaf_that_changes_its_sharding_is_not_donated(mesh):
    state = {"w": jax.device_put(fresh(8), NamedSharding(mesh, P("d")))}
    everywhere = NamedSharding(mesh, P())
    assert deleted_by(lambda s: {"w": s["w"] + 1}, state, out_shardings=everywhere) == (
        {"w": False},
    )


def test_a_call_that_fails_before_it_runs_deletes_nothing():
    params = {"w": fresh(4, 4)}
    with pytest.raises(TypeError):
        jaxfuse.fuse(sgd, donate=True)(params, fresh(8, 3))
    assert not params["w"].is_deleted()


def test_the_report_names_what_was_donated():
    step = lambda both, x: sgd(both["params"], x)
    both = {"params": {"u": fresh(4, 4), "v": fresh(4, 2)}, "other": fresh(5)}
    reported = messages(jaxfuse.fuse(step, donate=True), both, fresh(8, 4), kind="applied")
    assert reported == "donated both['params'] (2 arrays)"


def test_a_leaf_that_is_not_yet_sharded_is_declined_without_a_warning(mesh):
    step, state = lambda s: {"w": s["w"] + 1}, {"w": fresh(8)}
    split = NamedSharding(mesh, P("d"))
    assert deleted_by(step, state, out_shardings=split) == ({"w": False},)
    fused = jaxfuse.fuse(step, donate=True, out_shardings=split)
    assert not messages(fused, state, kind="applied")
    assert "s['w'] comes back in another sharding" in messages(fused, state, kind="declined")


@pytest.mark.parametrize("donate", [True, "all"])
@pytest.mark.parametrize("goes_back", [False, True])
def test_no_result_takes_a_buffer_in_another_memory(donate, goes_back, request):
    def step(s):
        moment = jax.device_put(s["m"], jax.memory.Space.Device) + 1
        moment = jax.device_put(moment, jax.memory.Space.Host) if goes_back else moment
        return s["w"] * 2, {"m": moment, "w": s["w"] + 1}

    host = fresh(4).sharding.with_memory_kind("pinned_host")
    state = {"m": jax.device_put(fresh(4), host), "w": fresh(4, seed=1)}
    expected = jax.jit(step)(state)
    assert_same(jaxfuse.fuse(step, donate=donate)(state), expected)
    if not request.config.getoption("public_jit"):  # There JAX pairs, so neither is donated.
        assert state["w"].is_deleted() and state["m"].is_deleted() == goes_back


def test_state_that_holds_a_partial_sum():
    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        x = jax.device_put(normal(8, 4), P("d"))
        gram = lambda x: jnp.dot(x.T, x, out_sharding=P(unreduced={"d"}))
        total = jax.jit(gram)(x)
        new = jaxfuse.fuse(lambda total, x: total + gram(x), donate=True)(total, x)
        assert_same(jax.reshard(new, P()), 2 * jnp.dot(x.T, x, out_sharding=P()))
    assert total.is_deleted()


@pytest.mark.usefixtures("private_dispatcher")
def test_the_state_keeps_its_buffers_when_unused_inputs_are_kept():
    step = lambda s, x: (x * 2, {"last": x + 3, "w": s["w"] + 1})
    state = {"last": fresh(4), "w": fresh(4, seed=1)}
    address = state["w"].unsafe_buffer_pointer()
    _, new = jaxfuse.fuse(step, donate=True, keep_unused=True)(state, fresh(4, seed=2))
    assert new["w"].unsafe_buffer_pointer() == address
    assert_same(new["w"], normal(4, seed=1) + 1)


def test_all_leaves_a_result_to_the_users_choice_and_passes_over_unused_inputs():
    args = lambda: (fresh(4), fresh(4, seed=1))
    step = lambda a, b: a + b
    assert deleted_by(step, *args(), donate="all", donate_argnums=1) == (False, True)
    step = lambda unused, b: b.astype(int)
    assert deleted_by(step, jnp.arange(4), fresh(4), donate="all") == (False, False)
    fused = jaxfuse.fuse(step, donate="all")
    assert not messages(fused, jnp.arange(4), fresh(4), kind="applied")


def test_debug_nans_can_be_switched_on_and_off_between_calls():
    step = jaxfuse.fuse(lambda w: w / w, donate=True)
    for _ in range(2):
        with jax.debug_nans(True), pytest.raises(FloatingPointError, match="div"):
            step(jnp.zeros(4))
        step(w := fresh(4))
        assert w.is_deleted()


def test_a_nested_call_does_not_make_a_repeated_array_look_harmless(capfd):
    step = jaxfuse.fuse(lambda s: [s[0] + 1, s[1] + 2], donate=True)
    jax.jit(lambda w: step([w, w]))(fresh(4))
    for _ in range(2):
        assert_same(step([fresh(4)] * 2), [normal(4) + 1, normal(4) + 2])
    assert "twice" not in capfd.readouterr().err


def test_the_report_keeps_dotted_keys_whole():
    step = jaxfuse.fuse(lambda s: jax.tree.map(jnp.negative, s), donate=True)
    state = {"layer.0": fresh(4), "layer.1": fresh(3)}
    assert messages(step, state, kind="applied") == "donated s (2 arrays)"


@pytest.mark.parametrize("stated", ["none", "results", "all"])
def test_a_result_on_the_host_takes_no_buffer_in_a_step_with_effects(stated):
    def step(s):
        jax.debug.callback(lambda: None)
        return jax.device_put(s["w"] * 2, jax.memory.Space.Host), {"w": s["w"] + 1}

    device = fresh(4).sharding
    results = {"out_shardings": (device.with_memory_kind("pinned_host"), device)}
    options = {"none": {}, "results": results, "all": results | {"in_shardings": device}}[stated]
    assert deleted_by(step, {"w": fresh(4)}, **options) == ({"w": stated == "all"},)


@pytest.mark.parametrize(
    "table", [normal(8, 8), jax.device_get(normal(8, 8)), jax.new_ref], ids=["jax", "numpy", "ref"]
)
@pytest.mark.usefixtures("private_dispatcher")
def test_the_state_keeps_its_buffers_beside_closed_over_arrays(table):
    is_ref, other = table is jax.new_ref, normal(8, 8, seed=1)
    table = jax.new_ref(normal(8, 8)) if is_ref else table

    def step(unused, state):
        new = {"w": state["w"] - 0.1, "v": state["v"] + other}
        product = state["w"] @ (table[...] if is_ref else table)
        return (product.sum() if is_ref else product), new  # With effects XLA pairs in order.

    fused, state = jaxfuse.fuse(step, donate=True), {"v": fresh(8, 8), "w": fresh(8, 8, seed=2)}
    for _ in range(2):
        before = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(state)]
        expected = jax.block_until_ready(step(0.0, state))
        assert_same(result := fused(0.0, state), expected)
        state = result[1]
        assert [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(state)] == before
