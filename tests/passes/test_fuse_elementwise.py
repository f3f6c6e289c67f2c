"""The pass, with its kernels interpreted and compared with `jax.jit`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    TRITON,
    assert_same,
    count,
    equations,
    findings,
    matches_jit,
    messages,
    needs_triton,
    normal,
)
from jax import lax
from jax.experimental import checkify
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import jaxpr_as_fun
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfuse
from jaxfuse import FuseElementwise, _jax
from jaxfuse.kernels.build import build
from jaxfuse.kernels.mosaic import Mosaic

KERNEL = "elementwise_kernel"
both_backends = pytest.mark.parametrize("backend", ["mosaic", TRITON])


def interpreted(backend="auto", **options):
    return [FuseElementwise("always", backend, interpret=True, **options)]


def check(fun, *args, kernels, backend="auto", **options):
    fused = matches_jit(fun, *args, passes=interpreted(backend), **options)
    assert count(fused, *args, name=KERNEL) == kernels
    return fused


def traced(fun, **options):
    return jaxfuse.fuse(fun, passes=interpreted(**options), strict=True)


def update(tx):
    def step(state, grads):
        updates, moments = tx.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], updates), moments

    return step


def training_state(tx, shapes):
    params = [normal(*shape) for shape in shapes]
    return (params, tx.init(params)), [normal(*shape, seed=1) for shape in shapes]


def chain(x):
    return jnp.tanh(x * 2 + 1) * x


def test_a_chain_writes_only_what_is_used_outside_it():
    fused = check(chain, normal(5), kernels=1)
    [(eqn, _)] = equations(fused, normal(5), name=KERNEL)
    assert len(eqn.outvars) == 1
    assert "pallas_call" in str(fused.trace(normal(5)).jaxpr)


@both_backends
def test_leaves_of_any_shape_share_a_launch(backend):
    leaves = [normal(*shape) for shape in [(), (1,), (0, 4), (7,), (9, 130)]]
    fused = check(lambda xs: [chain(x) for x in xs], leaves, kernels=1, backend=backend)
    assert count(fused, leaves, name="concatenate") == 0


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "auto") for name in ("sgd", "adam", "adamw", "lion", "rmsprop")),
        pytest.param("lion", "triton", marks=needs_triton),
    ],
)
def test_optimizers(name, backend):
    tx = getattr(optax, name)(0.1)
    args = training_state(tx, [(8, 16), (1,)])
    fused = matches_jit(update(tx), *args, passes=interpreted(backend), donate=True)
    assert "2 chains" in messages(fused, *args, kind="applied")
    assert count(fused, *args, name="sqrt") == count(fused, *args, name="sign") == 0


@both_backends
def test_broadcasts_and_mixed_types(backend):
    def mixed(x, row, column, counts, mask):
        y = jnp.where(mask, x * row + jnp.broadcast_to(column[:, None], x.shape), counts)
        return y.astype(jnp.bfloat16) * 2, counts * 3 + 1, y > 0, (y * 100).astype(jnp.int8)

    counts = jnp.arange(3 * 128).reshape(3, 128)
    args = normal(3, 128, dtype=jnp.bfloat16), normal(128), normal(3), counts, counts % 3 == 0
    check(mixed, *args, kernels=1, backend=backend)


def test_weak_types_survive():
    check(lambda x: x * 2 + 1, 3.0, kernels=1)


def test_64_bit_types():
    with jax.enable_x64():
        check(lambda x, n: chain(x) + n, np.linspace(0, 1, 5), np.arange(5), kernels=1)


@both_backends
def test_norms_are_summed_in_the_kernel(backend):
    def step(params):
        updates = [p * 0.1 + 1 for p in params]
        params = optax.apply_updates(params, updates)
        return params, optax.tree.norm(updates), [u.sum() for u in updates]

    params = [normal(1025), normal(1), normal(2, 64)]
    fused = check(step, params, kernels=1, backend=backend)
    assert count(fused, params, name="reduce_sum") == 0


def test_a_clipping_factor_and_a_scheduled_rate_are_arguments():
    rate = optax.linear_schedule(0.1, 0.0, 10)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(rate))
    args = training_state(tx, [(128,), (128,)])
    fused = matches_jit(update(tx), *args, passes=interpreted(min_ops=1))
    on_arrays = [eqn for eqn in fused.trace(*args).jaxpr.eqns if eqn.outvars[0].aval.shape]
    assert [eqn.primitive.name for eqn in on_arrays] == [KERNEL]


def test_only_sums_that_are_added_up_are_pooled():
    def sums(xs):
        a, b, c, d = (chain(x).sum() for x in xs)
        return jnp.stack([a + b + c + d, c])

    xs = [normal(4, seed=seed) for seed in range(4)]
    [(eqn, _)] = equations(traced(sums), xs, name=KERNEL)
    a, b, c, d = (chain(x).sum() for x in xs)
    assert_same(jax.jit(jaxpr_as_fun(eqn.params["kernel"]))(*xs), [a + b, 0 * b, c, d])


def test_a_path_through_another_equation_splits_a_chain():
    check(lambda x: chain(x) + chain(jnp.cumsum(chain(x) + 1)), normal(5), kernels=2)


def test_a_missing_primitive_splits_a_chain():
    fun, x = lambda x: chain(jnp.expm1(chain(x))), normal(5)
    check(lambda x: chain(jnp.exp(chain(x))), x, kernels=1, backend="mosaic")
    fused = check(fun, x, kernels=2, backend="mosaic")
    assert "split at expm1" in messages(fused, x, kind="declined")


def test_triton_takes_what_mosaic_lacks_or_is_declined_where_jax_has_none():
    fun, x = lambda x: chain(jnp.expm1(chain(x))), normal(5)
    fused = check(fun, x, kernels=int(_jax.HAS_TRITON), backend="triton")
    assert ("Triton" in messages(fused, x, kind="declined")) != _jax.HAS_TRITON


def test_a_group_that_fails_is_left_out_alone(monkeypatch):
    store = Mosaic.store

    def no_integers(self, ref, start, block):
        if block.dtype == jnp.int32:
            raise NotImplementedError("no integers")
        store(self, ref, start, block)

    monkeypatch.setattr(Mosaic, "store", no_integers)
    build.cache_clear()
    args = normal(5), jnp.arange(5)
    fused = check(lambda x, n: (chain(x), n * 2 + 1), *args, kernels=1, backend="mosaic")
    assert "no integers" in messages(fused, *args, kind="declined")


def test_equations_with_metadata_are_left_alone():
    def tagged(x):
        with set_xla_metadata(tag="keep"):
            return chain(x)

    check(tagged, normal(5), kernels=0)
    assert count(traced(chain), normal(5), name=KERNEL) == 1


def test_min_ops():
    assert not count(traced(chain, min_ops=5), normal(5), name=KERNEL)
    assert count(traced(jnp.exp, min_ops=1), normal(5), name=KERNEL)


def test_only_arrays_past_the_offsets_are_declined():
    largest, past = (jax.ShapeDtypeStruct((n,), jnp.float32) for n in (2**31, 2**31 + 1))
    assert count(traced(chain), largest, name=KERNEL)
    [finding] = findings(traced(chain), past, kind="declined")
    assert "2**31" in finding.message


def test_a_chain_with_too_many_operands_is_cut():
    eqns = traced(sum).trace([jax.ShapeDtypeStruct((4,), jnp.float32)] * 600).jaxpr.eqns
    assert {eqn.primitive.name for eqn in eqns} == {KERNEL}
    assert max(len(eqn.invars) for eqn in eqns) < 512


def test_only_operands_that_die_are_overwritten():
    def overwrites(fun):
        [(eqn, _)] = equations(traced(fun), normal(4), name=KERNEL)
        return "input_output_aliases=((0, 0),)" in str(eqn)

    assert overwrites(lambda x: chain(lax.cumsum(x)))
    assert not overwrites(chain)  # The caller's array.
    assert not overwrites(lambda x: (y := lax.cumsum(x), chain(y)))
    assert not overwrites(lambda x: chain(y := lax.cumsum(x)) @ y)


def test_loops_and_branches():
    def fun(x):
        x, _ = lax.scan(lambda x, _: (chain(x), None), x, length=2)
        return lax.cond(x[0] > 0, chain, lambda x: x, x)

    check(fun, normal(5), kernels=2)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(lambda x: f(x).sum()),
        lambda f: lambda x: jax.jvp(f, (x,), (x + 1,)),
        lambda f: lambda x: jax.vmap(f, 1)(jnp.stack([x, -x], 1)),
        lambda f: jax.grad(lambda x: jax.checkpoint(f)(x).sum()),
    ],
    ids=["grad", "jvp", "vmap", "checkpoint"],
)
def test_transformations_keep_custom_derivatives(transform):
    def fun(x):
        # The second term's slope is infinite at zero, and has to stay cut off.
        return jax.nn.relu(x * 2) + lax.cumsum(lax.stop_gradient(x * x)) ** 0.5

    x = jnp.arange(4.0)
    rewritten = jaxfuse.fuse(fun, passes=interpreted(), strict=True).trace(x).jaxpr
    assert KERNEL in str(rewritten)
    with_kernels = lambda x: jaxpr_as_fun(rewritten)(x)[0]
    assert_same(jax.jit(transform(with_kernels))(x), jax.jit(transform(fun))(x))


def with_one_kernel(fun, *args):
    """The rewritten `fun`. Under a transformation on several devices, `fuse` would decline."""
    return jaxpr_as_fun(check(fun, *args, kernels=1).trace(*args).jaxpr)


@pytest.mark.parametrize("around", [lambda f: f, jax.jit, jax.checkpoint, jax.vmap])
def test_checkify_finds_a_nan_made_inside_a_kernel(around):
    fun, x = lambda x: [jnp.where(x > 0, jnp.log(x), 0) * 2], jnp.ones((2, 3))
    checked = jax.jit(checkify.checkify(around(with_one_kernel(fun, x)), checkify.float_checks))
    x = jnp.stack([x, x]) if around is jax.vmap else x
    error, result = checked(x + 1)
    assert error.get() is None
    assert_same(result, fun(x + 1))
    assert "nan generated by primitive: log" in checked(-x)[0].get()


@pytest.mark.parametrize("policy", [None, jax.checkpoint_policies.everything_saveable])
@pytest.mark.parametrize("looped", [False, True])
def test_the_gradient_of_a_checkpoint_whose_custom_rule_is_a_kernel(policy, looped):
    x = normal(5)
    rule = lambda x, dx: [jnp.sin(x) * 2, jnp.cos(x) * dx * 3]

    def derivatives(rule):
        fun = jax.custom_jvp(lambda x: jnp.sin(x) * 2)
        fun.defjvp(lambda primals, tangents: tuple(rule(*primals, *tangents)))
        layer = jax.checkpoint(lambda x: fun(fun(x)) ** 2, policy=policy)
        loop = lambda x: lax.scan(lambda x, _: (layer(x), None), x, length=2)[0]
        gradient = jax.grad(lambda x: (loop if looped else layer)(x).sum())
        return jax.jit(lambda x: jax.jvp(gradient, (x,), (x,)))(x)

    assert_same(derivatives(with_one_kernel(rule, x, x)), derivatives(rule))


def test_vmap_leaves_an_unmapped_leaf_unmapped():
    fun, w = lambda x, w: [x * 2 + 1, w * 2 + 1], normal(5)
    run = lambda fun: jax.vmap(fun, (1, None), [0, None])(normal(5, 3), w)
    assert_same(run(with_one_kernel(fun, w, w)), run(fun))


def test_a_kernel_can_be_transposed():
    fun, w = lambda x, w: [x * jnp.exp(w) + x], normal(5)
    run = lambda fun: jax.linear_transpose(lambda x: fun(x, w), w)([normal(5, seed=1)])
    assert_same(run(with_one_kernel(fun, w, w)), run(fun))


def test_a_cast_that_ends_one_chain_is_read_by_the_next():
    fun = lambda weak, x: x * (jnp.sin(weak) * 2).astype("float32") + x
    check(fun, jnp.full(1, 2.0), normal(5), kernels=2)


def test_a_constant_array_is_not_taken_for_a_scalar():
    option = "jax_use_simplified_jaxpr_constants"
    if option not in jax.config.values:
        pytest.skip("this JAX has no literal arrays")
    before, table = jax.config.values[option], np.arange(5, dtype="float32")
    jax.config.update(option, True)
    try:
        check(lambda x: (x * table + x) * 2, normal(5), kernels=1)
    finally:
        jax.config.update(option, before)


def test_a_custom_vjp_inside_a_kernel():
    flip = jax.custom_vjp(lambda x: x * 1)
    flip.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))
    rewritten = check(lambda x: flip(x * 3), 1.0, kernels=1).trace(1.0).jaxpr
    assert jax.grad(lambda x: jaxpr_as_fun(rewritten)(x)[0])(1.0) == -3


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_state_runs_shard_by_shard(axis_type):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2)

    def step(params, grads):
        params = [p - 0.1 * g for p, g in zip(params, grads)]
        return params, optax.tree.norm(params)

    specs = P("a", "b"), P(None, ("a", "b")), P("a"), P()
    params = [jax.device_put(normal(4, 8), NamedSharding(mesh, spec)) for spec in specs]
    fused = matches_jit(step, params, params, passes=interpreted())
    assert "4 chains" in messages(fused, params, params, kind="applied")
    assert set(fused.explain(params, params).to_dict()["fuse"]["collectives"]) == {"all-reduce"}
    for new, old in zip(fused(params, params)[0], params):
        assert new.sharding.is_equivalent_to(old.sharding, 2)


def test_an_unknown_sharding_is_declined(mesh):
    x = jax.device_put(normal(4, 8), NamedSharding(mesh, P("d")))
    scale = jax.device_put(normal(4, 8), NamedSharding(mesh, P()))
    fused = check(lambda x, scale: chain(lax.cumsum(x, 1)) * scale, x, scale, kernels=0)
    assert "not known" in messages(fused, x, scale, kind="declined")
    assert count(traced(lambda x, _: chain(lax.cumsum(x, 1)) * x), x, scale, name=KERNEL) == 1


@pytest.mark.parametrize("spec", [P(), P("d")])
def test_a_gradient_takes_the_sharding_of_its_parameter(mesh, spec):
    def step(w, x):
        return w - 0.1 * jax.grad(lambda w: jnp.sin(x @ w).sum())(w)

    w = jax.device_put(normal(8, 4), NamedSharding(mesh, spec))
    x = jax.device_put(normal(4, 8), NamedSharding(mesh, P("d")))
    assert check(step, w, x, kernels=1)(w, x).sharding.is_equivalent_to(w.sharding, 2)


def test_inside_shard_map(mesh):
    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(P("d"), P()), out_specs=(P("d"), P()))
    def fun(x, w):
        y = chain(x) + w
        return y, lax.psum(y.sum(), "d")

    args = normal(8), normal(2)
    fused = matches_jit(fun, *args, passes=interpreted())
    assert count(fused, *args, name=KERNEL) == 1
    loss = lambda f: jax.jit(jax.grad(lambda *a: f(*a)[0].sum(), (0, 1)))(*args)
    assert_same(loss(jaxpr_as_fun(fused.trace(*args).jaxpr)), loss(fun))


@pytest.mark.parametrize("each", [FuseElementwise(), FuseElementwise("always")])
def test_a_cpu_gets_no_compiled_kernels(each):
    fused = matches_jit(chain, normal(5), passes=[each])
    assert count(fused, normal(5), name=KERNEL) == 0
    assert "not for a CPU" in messages(fused, normal(5), kind="declined")
    assert count(traced(chain), normal(5), name=KERNEL) == 1


@pytest.mark.parametrize(
    "argument", [{"policy": "never"}, {"backend": "cuda"}, {"interpret": 1}, {"min_ops": 0}]
)
def test_bad_arguments_are_named(argument):
    with pytest.raises(ValueError, match=next(iter(argument))):
        FuseElementwise(**argument)
