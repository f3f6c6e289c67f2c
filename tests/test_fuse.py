import copy
import dataclasses
import logging
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, count, matches_jit, messages, normal
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfuse
from jaxfuse.ir import Graph, descend, limits
from jaxfuse.transforms.splicing import Edit


@dataclasses.dataclass(frozen=True)
class Replace:
    """Replaces each `tanh`, at any depth, and records the contexts that it saw."""

    by: object = lambda x: 2 * lax.logistic(2 * x) - 1
    seen: list = dataclasses.field(default_factory=list)

    def run(self, jaxpr, context):
        def rewrite(body, scope):
            edit = Edit(Graph(body))
            for index, eqn in enumerate(body.eqns):
                if eqn.primitive.name == "tanh":
                    edit.replace([index], lambda x: [self.by(x)], eqn.invars, eqn.outvars)
                    context.applied("replaced tanh", eqn)
            return edit.finish()

        self.seen.append(context)
        return descend(jaxpr, rewrite)


@dataclasses.dataclass(frozen=True)
class Custom:
    run: object


def layer(w, x):
    return jnp.tanh(x @ w)


def test_exports_only_the_documented_names():
    expected = """BatchRepeats ChainUpdates CoalesceCollectives Context FoldScatters FuseAttention
        FuseElementwise JaxfuseError JaxfuseWarning MemoryLimitError Pass ReleaseBuffers Report
        SafeWhere SelectToCond SimplifyProducts SinkIntoLoops SkipMasked TileRows conditional_block
        default_passes filter_fuse fuse offline_devices tune"""
    assert sorted(jaxfuse.__all__) == expected.split()


def test_import_loads_no_flax_optax_or_pallas():
    code = """if True:
        import sys, jaxfuse
        assert not {"flax", "optax", "jax.experimental.pallas", "matplotlib"} & set(sys.modules)
        jaxfuse.flax.train_step"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_takes_pytrees_keywords_static_arguments_and_keys():
    def fun(tree, mode, *, key, scale):
        noise = jax.random.normal(key, (3,))
        return {"y": jnp.tanh(tree["x"]) * scale + noise if mode == "a" else 1.0, "none": None}

    options = {"static_argnums": 1, "static_argnames": "scale"}
    fused = jaxfuse.fuse(fun, passes=[Replace()], strict=True, **options)
    for mode in "aba":
        args, kwargs = ({"x": normal(3)}, mode), {"key": jax.random.key(0), "scale": 2}
        assert_same(fused(*args, **kwargs), jax.jit(fun, **options)(*args, **kwargs))


def test_works_as_a_method_and_keeps_the_name():
    class Model:
        @jaxfuse.fuse(static_argnums=0)
        def double(self, x):
            """Twice."""
            return 2 * x

    assert Model().double(3) == 6
    assert (Model.double.__name__, Model.double.__doc__) == ("double", "Twice.")


def test_rewrites_once_for_each_signature_and_sharding(mesh):
    replace = Replace()
    fused = jaxfuse.fuse(layer, passes=[replace], strict=True)
    w, x = normal(4, 4), normal(8, 4)
    split = jax.device_put(x, NamedSharding(mesh, P("d")))
    for batch in (x, x + 1, np.asarray(x), split, split + 1, x[:4], x):
        assert_same(fused(w, batch), layer(w, batch))
    assert [len(context.devices) for context in replace.seen] == [1, 4, 1]
    assert replace.seen[1].in_shardings == (None, split.sharding)


@pytest.mark.usefixtures("private_dispatcher")
def test_a_repeated_call_runs_no_python_but_the_wrapper():
    fused, args = jaxfuse.fuse(layer), (normal(4, 4), normal(8, 4))
    fused(*args)
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        fused(*args)
    finally:
        sys.setprofile(None)
    assert calls == ["__call__"]


def test_a_call_compiles_once(caplog):
    fused, args = jaxfuse.fuse(lambda w, x: layer(w, x), passes=[Replace()]), (normal(4, 4),) * 2
    with jax.log_compiles(), caplog.at_level(logging.INFO):
        fused(*args), fused(*args), fused.lower(*args).compile()
    assert sum("Finished XLA compilation" in line for line in caplog.messages) == 1
    assert [r.message for r in caplog.records if r.name == "jaxfuse"] == [
        "compiling <lambda> for cpu with Replace"
    ]


def test_trace_lower_and_eval_shape():
    fused, args = jaxfuse.fuse(layer, passes=[Replace()]), (normal(4, 4), normal(8, 4))
    assert "tanh" not in str(fused.trace(*args).jaxpr)
    assert_same(fused.lower(*args).compile()(*args), layer(*args))
    assert fused.eval_shape(*args) == jax.jit(layer).eval_shape(*args)


@pytest.mark.parametrize("passes", [(), None])
def test_with_nothing_to_do_the_program_is_jits(passes):
    args = normal(4, 4), normal(8, 4)
    ours, theirs = jaxfuse.fuse(layer, passes=passes), jax.jit(layer)
    assert ours.lower(*args).as_text() == theirs.lower(*args).as_text()


def test_keeps_stated_shardings_of_its_own_and_of_nested_jits(mesh):
    rows = NamedSharding(mesh, P("d"))
    inner = jax.jit(layer, out_shardings=NamedSharding(mesh, P(None, "d")))
    args = normal(4, 4), normal(8, 4)
    fused = matches_jit(lambda w, x: inner(w, x) + 1, *args, passes=[Replace()], out_shardings=rows)
    assert fused(*args).sharding == rows
    assert (count(fused, *args, name="jit"), count(fused, *args, name="tanh")) == (1, 0)


TRANSFORMS = {
    "jit": jax.jit,
    "grad": lambda f: jax.grad(lambda w, x: f(w, x).sum()),
    "jit of grad": lambda f: jax.jit(jax.grad(lambda w, x: f(w, x).sum())),
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (w, x)),
    "vmap": lambda f: jax.vmap(f, (None, 0)),
    "scan": lambda f: lambda w, x: lax.scan(lambda c, row: (c, f(w, row)), 0, x)[1],
    "pmap": lambda f: jax.pmap(f, in_axes=(None, 0)),
    "shard_map": lambda f: jax.shard_map(
        f, mesh=jax.sharding.Mesh(jax.devices(), "d"), in_specs=(P(), P("d")), out_specs=P("d")
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_composes_and_donates_nothing_when_nested(transform):
    replace, args = Replace(), (normal(4, 4), normal(8, 4))
    fused = jaxfuse.fuse(layer, passes=[replace, jaxfuse.ReleaseBuffers("always")], donate=True)
    assert_same(transform(fused)(*args), transform(layer)(*args))
    assert replace.seen[0].nested and not any(arg.is_deleted() for arg in args)


def test_closes_over_tracers_and_drops_its_compiler_options_under_jit():
    options = {"xla_cpu_enable_fast_min_max": False}
    outer = lambda w, x: jaxfuse.fuse(lambda x: layer(w, x), compiler_options=options)(x)
    assert_same(jax.jit(outer)(normal(4, 4), normal(8, 4)), layer(normal(4, 4), normal(8, 4)))


def test_effects_keep_their_count_and_order():
    seen = []

    def fun(total, x):
        for step in range(3):
            jax.debug.callback(lambda _, step=step: seen.append(step), x, ordered=True)
            jax.jit(lambda ref, x: ref.__setitem__(..., 2 * ref[...] + x))(total, x := jnp.tanh(x))

    ours, theirs = jax.new_ref(jnp.ones(3)), jax.new_ref(jnp.ones(3))
    jaxfuse.fuse(fun, passes=[Replace()], strict=True)(ours, normal(3))
    jax.effects_barrier()
    assert seen == [0, 1, 2]
    jax.jit(fun)(theirs, normal(3))
    assert_same(ours[...], theirs[...])


def test_weak_types_and_constants_survive():
    table = np.arange(3.0, dtype=np.float32)
    inner = jax.jit(lambda x: jnp.tanh(x) * table)
    fun = lambda x, s: (jax.checkpoint(inner)(x), jnp.tanh(s), 1.0)
    fused = matches_jit(fun, normal(3), 0.5, passes=[Replace(lambda x: jnp.sinh(x) / jnp.cosh(x))])
    assert count(fused, normal(3), 0.5, name="tanh") == 0


BROKEN = {
    "boom": lambda jaxpr, _: (_ for _ in ()).throw(KeyError("boom")),
    "must return a ClosedJaxpr": lambda jaxpr, _: None,
    "output 0 was": lambda jaxpr, _: jax.make_jaxpr(lambda w, x: x.sum())(*jaxpr.in_avals),
    "had 2 inputs": lambda jaxpr, _: jax.make_jaxpr(lambda x: x)(jaxpr.in_avals[1]),
    "not defined": lambda jaxpr, _: jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(eqns=jaxpr.eqns[1:])),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_failing_pass_raises_or_is_left_out(cause):
    args, passes = (normal(4, 4), normal(8, 4)), [Custom(BROKEN[cause]), Replace()]
    with pytest.raises(jaxfuse.JaxfuseError, match=f"(?s)Custom failed.*{cause}"):
        jaxfuse.fuse(layer, passes=passes, strict=True)(*args)
    fused = jaxfuse.fuse(layer, passes=passes)
    with pytest.warns(jaxfuse.JaxfuseWarning, match=f"(?s)Custom failed.*{cause}") as warned:
        assert_same(fused(*args), layer(*args))
        fused(*args)
    assert len(warned) == 1 and count(fused, *args, name="tanh") == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"passes": jaxfuse.TileRows()}, "passes must be a list"),
        ({"passes": [jaxfuse.TileRows]}, r"write TileRows\(\)"),
        ({"passes": ["tile"]}, "has no method run"),
        ({"donate": 0}, "donate must be one of"),
        ({"donate": "yes"}, "donate must be one of"),
        ({"strict": "no"}, "strict must be one of"),
        ({"statik_argnums": 0}, "statik_argnums"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxfuse.fuse(layer, **options)


def nest(fun, levels, copies=1):
    for _ in range(levels):
        fun = jax.jit(lambda x, inner=fun: sum(inner(x + i) for i in range(copies)))
    return fun


def test_declines_past_its_limits_of_size_and_nesting():
    huge = jaxfuse.fuse(nest(jnp.tanh, 24, copies=2), passes=[Replace()], strict=True)
    assert "the limit is 1,000,000" in messages(huge, 1.0, kind="declined")
    fun = jnp.tanh
    for _ in range(limits.MAX_NESTING + 2):
        (fun := nest(fun, 1)).trace(1.0)
    deep = jaxfuse.fuse(fun, passes=[Replace()], strict=True)
    assert "nests deeper" in messages(deep, 1.0, kind="declined")


def test_can_be_copied_and_pickled():
    fused = jaxfuse.fuse(abs, donate=True)
    fused(normal(4))
    for again in copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)):
        assert_same(again(x := jnp.copy(normal(4))), abs(normal(4)))
        assert x.is_deleted()
