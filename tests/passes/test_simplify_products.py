import functools

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same, equations, matches_jit, messages, normal
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxfuse
from benchmarks import workloads
from benchmarks.experts import algebra
from jaxfuse.cost.work import total_flops
from jaxfuse.ir import size, walk
from jaxfuse.planner.plan import flattened

ALWAYS = [jaxfuse.SimplifyProducts("always")]
N = 24
PAIR = normal(N, 3) / 2, normal(N, 3, seed=1) / 2
# Repeated, negative and out of range.
IDS = jnp.array([3, 3, -1, 40, -77])


def with_gradient(fun, argnums=(0, 1)):
    return jax.value_and_grad(lambda *args: jnp.nansum(jnp.sin(fun(*args))), argnums)


def largest(fused, *args):
    """The elements of the largest value that a product or a scatter makes, or that rows are gathered to."""
    made = ("dot_general", "gather", "scatter-add", "pad", "exp")
    eqns = (eqn for eqn, _ in walk(fused.trace(*args).jaxpr) if eqn.primitive.name in made)
    return max(size(eqn.outvars[0]) for eqn in eqns)


READS = {
    "diag": jnp.diag,
    "off the diagonal": lambda s: jnp.diagonal(s, -2),
    "trace": lambda s: jnp.trace(s, 1),
    "einsum": lambda s: jnp.einsum("ii->i", s),
    "times eye": lambda s: (s * jnp.eye(N)).sum(1),
    "a row": lambda s: s[-1],
    "a corner": lambda s: s[2:9:3, 5:],
    "a window": lambda s: lax.dynamic_slice(s, (IDS[3], IDS[0]), (20, 2)),
    "rows": lambda s: s[IDS],
    "filled columns": lambda s: jnp.take(s, IDS, 1, fill_value=2.0),
    "clipped pairs": lambda s: s.at[IDS, IDS[::-1]].get(mode="clip"),
    "one of each row": lambda s: jnp.take_along_axis(s, jnp.arange(N)[::-1, None], 1),
    "rows of a softmax": lambda s: jax.nn.softmax(s.T)[IDS],
}


@pytest.mark.parametrize("name", READS)
def test_entries_are_computed_without_the_result(name):
    def fun(a, b):
        return READS[name](jax.nn.relu(jnp.exp(a @ b.T - (a**2).sum(1)[:, None]) - b @ b.T))

    assert largest(matches_jit(with_gradient(fun), *PAIR, passes=ALWAYS), *PAIR) < N * N / 2


@pytest.mark.parametrize(
    "around",
    [jax.checkpoint, lambda f: lambda *args: jax.vmap(f)(*(jnp.stack([x, 2 * x]) for x in args))],
    ids=["checkpoint", "vmap"],
)
def test_a_diagonal_under_a_transformation(around):
    step = with_gradient(around(lambda a, b: jnp.diag(jnp.exp(a @ b.T))))
    assert largest(matches_jit(step, *PAIR, passes=ALWAYS), *PAIR) < N * N


def test_a_result_that_is_also_read_whole_stays():
    fun = lambda a, b: jnp.diag(s := a @ b.T) - jax.nn.logsumexp(s, 1)
    assert not messages(matches_jit(fun, *PAIR, passes=ALWAYS), *PAIR, kind="applied")


def test_two_picks_that_meet_under_a_root_share_their_bits():
    def fun(use, a, b):
        return use(jnp.diag(s := a @ b.T)[0] - s[0, 0])

    for use, acts in (jnp.sqrt, False), (jnp.tanh, True):
        fused = jaxfuse.fuse(functools.partial(fun, use), passes=ALWAYS, strict=True)
        assert bool(messages(fused, *PAIR, kind="applied")) == acts


def test_zeros_that_the_program_wrote_still_make_nans():
    fun = lambda a, b: jnp.zeros((N, N)).at[IDS[:1]].add(a[:, 0]) @ b.at[5].set(jnp.inf)
    assert jnp.isnan(matches_jit(fun, *PAIR, passes=ALWAYS)(*PAIR)[0]).all()


def test_a_row_that_is_dropped_makes_no_nan_of_an_inf():
    step = jax.grad(lambda a, b: (a @ b.T)[jnp.array([N - 1, N])].sum(), (0, 1))
    args = [each.at[-1, 0].set(jnp.inf) for each in PAIR]
    fused = jaxfuse.fuse(step, passes=ALWAYS, strict=True)
    assert_same(*(jax.tree.map(jnp.isinf, each(*args)) for each in (fused, jax.jit(step))))
    assert largest(fused, *args) < N * N


W, X = normal(N, N) / 5, normal(2, N)
CHAINS = {
    "a chain": lambda a, b: a @ b.T @ W @ X.T,
    "a long one": lambda a, b: functools.reduce(jnp.matmul, [a, b.T, W, a, b.T, W.T, X[0]]),
    "low rank": lambda a, b: X @ (W + a @ b.T),
    "scaled": lambda a, b: X @ (W - 2 * (a @ b.T) * X[0] / 3).T,
    "two ranks": lambda a, b: X @ (a @ b.T + W + b @ jnp.sin(a).T),
    "heads": lambda a, b: jnp.einsum(
        "ri,ihd->rhd", X, W.reshape(N, 4, 6) + (a @ b.T).reshape(N, 4, 6)
    ),
    "a bias": lambda a, b: X @ (a @ b.T + X[0]),
    "a sum": lambda a, b: (a @ b.T).sum(1) / N,
    "an outer product": lambda a, b: X @ (W + jnp.outer(a[:, 0], b[:, 1])),
    "a checkpoint": jax.checkpoint(lambda a, b: X @ (W + a @ b.T)),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_builds_no_square_matrix(name):
    assert largest(matches_jit(with_gradient(CHAINS[name]), *PAIR, passes=ALWAYS), *PAIR) < N * N


def test_layers_under_scan_stack_no_merged_weights():
    def fun(a, b, ws):
        layer = lambda x, own: (jnp.tanh(x @ (own[0] + own[1] @ own[2].T)), None)
        return lax.scan(layer, X, (ws, jnp.stack([a, b]), jnp.stack([b, a])))[0]

    args = *PAIR, jnp.stack([W, W.T])
    assert largest(matches_jit(with_gradient(fun), *args, passes=ALWAYS), *args) < N * N


def test_a_gradient_taken_outside():
    for fun in CHAINS["low rank"], lambda a, b: jnp.diag(jnp.exp(a @ b.T)):
        fused = jaxfuse.fuse(fun, passes=ALWAYS, strict=True)
        assert_same(*(with_gradient(each)(*PAIR) for each in (fused, fun)))
        assert largest(jax.jit(fused), *PAIR) < N * N


def test_a_gradient_taken_outside_drops_rows_that_are_out_of_range():
    fused = jaxfuse.fuse(fun := lambda a, b: (a @ b.T)[IDS], passes=ALWAYS, strict=True)
    assert_same(*(with_gradient(each)(*PAIR) for each in (fused, fun)))


@pytest.mark.parametrize("fun", [lambda a, b: jnp.diag(a @ b.T), lambda a, b: a @ b.T @ b[:, 0]])
def test_each_device_of_a_shard_map(fun, mesh):
    grads = lambda *args: with_gradient(fun)(*args)[1]
    step = jax.shard_map(grads, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    args = tuple(normal(4 * N, 3, seed=seed) for seed in range(2))
    assert largest(matches_jit(step, *args, passes=ALWAYS), *args) < N * N


def test_no_product_has_a_lower_precision_or_a_narrower_type_than_was_written():
    def fun(a, b, w, x):
        return x @ (w + jnp.matmul(a, b.T, precision="highest")).astype(jnp.bfloat16)

    args = *PAIR, W, X.astype(jnp.bfloat16)
    products = [
        eqn
        for eqn, _ in equations(matches_jit(fun, *args, passes=ALWAYS), *args, name="dot_general")
    ]
    assert len(products) == 3
    for eqn in products:
        assert {*eqn.params["precision"]} == {lax.Precision.HIGHEST}
        assert {atom.aval.dtype.name for atom in (*eqn.invars, *eqn.outvars)} == {"float32"}


@pytest.mark.parametrize(
    "fun",
    [
        lambda a, b, w: jnp.vdot(r := w - a @ b.T, r),
        lambda a, b, w: jax.grad(lambda a: ((w - a @ b.T) ** 2).sum())(a),
        lambda a, b, w: X @ (w + a @ b.T - jnp.copy(w)),
        lambda a, b, w: X.astype("float16") @ (w + a @ b.T).astype("float16"),
        lambda a, b, w: X @ (w + jnp.matmul(a, b.T, precision="F32_F32_F32")),
        lambda a, b, w: X @ lax.reduce_precision(w + a @ b.T, 5, 3),
    ],
    ids=["a square", "its gradient", "cancelling", "short range", "an algorithm", "rounded"],
)
def test_what_would_lose_digits_stays(fun):
    assert not messages(matches_jit(fun, *PAIR, W, passes=ALWAYS), *PAIR, W, kind="applied")


EDGES = 96
SEND, KIND = jnp.arange(EDGES) * 5 % 7, jnp.arange(EDGES) % 2
TABLES = normal(9, 8), normal(3, 8, 6) / 3
LOOKUPS = {
    "typed edges": lambda h, m, send, kind: jnp.einsum("ei,eio->eo", h[send], m[kind]),
    "taken": lambda h, m, send, kind: jax.vmap(jnp.dot)(jnp.take(h, send, 0), jnp.take(m, kind, 0)),
    "summed by hand": lambda h, m, send, kind: (h[send][:, :, None] * m[kind]).sum(1),
    "experts": lambda h, m, send, kind: jnp.einsum("ei,eio->eo", jnp.tanh(h[send]), m[kind]),
    "into nodes": lambda h, m, send, kind: jax.ops.segment_sum(
        jnp.einsum("ei,eio->eo", h[send], m[kind]) * (1.0 + kind[:, None]), send[::-1], 8
    ),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_weights_are_not_copied_for_each_row(name):
    fused = matches_jit(step := with_gradient(LOOKUPS[name]), *TABLES, SEND, KIND, passes=ALWAYS)
    assert largest(fused, *TABLES, SEND, KIND) < EDGES * 8 * 6
    beyond = SEND.at[3].set(50).at[4].set(-50), KIND.at[5].set(9)
    assert_same(fused(*TABLES, *beyond), jax.jit(step)(*TABLES, *beyond))


@pytest.mark.parametrize("name", LOOKUPS)
def test_an_inf_spoils_only_what_it_did(name):
    """No edge leaves node 8 or is of kind 2. Node 7 sends along edges of one kind."""
    send, (h, m) = SEND.at[0].set(7), TABLES
    step = jax.grad(lambda *args: LOOKUPS[name](*args).sum(), (0, 1))
    fused = jaxfuse.fuse(step, passes=ALWAYS, strict=True)
    for tables in (h.at[7:].set(jnp.inf), m), (h, m.at[1:, 0, 0].set(jnp.inf)):
        own, plain = (
            jax.tree.map(jnp.isfinite, f(*tables, send, KIND)) for f in (fused, jax.jit(step))
        )
        assert_same(own, plain)
    assert "another order" in messages(fused, h, m, send, KIND, kind="applied")


def test_under_an_outer_gradient_weights_are_gathered():
    fused = jaxfuse.fuse(LOOKUPS["typed edges"], passes=ALWAYS, strict=True)
    grads = jax.grad(lambda h, m: fused(h, m, SEND, KIND).sum(), 1)(
        TABLES[0].at[8].set(jnp.inf), TABLES[1]
    )
    assert jnp.isfinite(grads).all()


NAMES = "gp_variance", "outer_product_mean", "merged_lora", "typed_edges"


def assert_as_little_work_as_by_hand(name, mesh=None):
    (step, *args), (by_hand, *_) = (algebra.PATTERNS[name](each) for each in (False, True))
    args = workloads.place(jax.eval_shape(lambda: args), mesh) if mesh else args
    steps = jaxfuse.fuse(step, donate=True, strict=True), jax.jit(by_hand)
    ours, least = (total_flops(flattened(each.trace(*args).jaxpr)) for each in steps)
    assert ours <= 1.2 * least


@pytest.mark.parametrize("name", NAMES)
def test_by_default_a_cpu_does_the_work_by_hand(name):
    assert_as_little_work_as_by_hand(name)


@pytest.mark.parametrize("name", NAMES)
def test_by_default_a_gpu_does_the_work_by_hand(name, h100s):
    assert_as_little_work_as_by_hand(name, h100s())
