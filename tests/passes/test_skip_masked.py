import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from generated.forced import SkipAsOnAGpu
from helpers import assert_same, count, equations, findings, matches_jit, messages, normal
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jaxfuse
from benchmarks.experts import masked
from benchmarks.workloads import place
from jaxfuse.cost.compiled import read_figures

SKIP = [jaxfuse.SkipMasked("always")]
BATCH, LENGTH, WIDTH, VOCABULARY = 4, 6, 5, 11
PARAMS = {"w": normal(WIDTH, WIDTH) / 2, "head": normal(WIDTH, VOCABULARY), "b": normal(VOCABULARY)}
X = normal(BATCH, LENGTH, WIDTH)
LABELS = jnp.arange(BATCH * LENGTH).reshape(BATCH, LENGTH) % VOCABULARY


def masks(*shape):
    draws = np.random.default_rng(0).random(shape)
    one = np.arange(draws.size).reshape(shape) == draws.size - 1
    return [jnp.asarray(each) for each in (draws < 0.3, draws < 0, one, ~one, draws < 1)]


KEEPS = masks(BATCH, LENGTH)


def logits_of(params, x):
    return jnp.tanh(x @ params["w"]) @ params["head"] + params["b"]


def losses_of(params, x):
    return optax.softmax_cross_entropy_with_integer_labels(logits_of(params, x), LABELS)


def products_outside_loops(fused, *args):
    found = equations(fused, *args, name="dot_general")
    return sum(not any(e.primitive.name in ("while", "cond") for e in s.parents) for _, s in found)


def skips_all(fun, *args, keeps=KEEPS, passes=SKIP, left=0, **options):
    """For each mask, from none kept to all, as the last argument."""
    fused, plain = matches_jit(fun, *args, keeps[0], passes=passes, **options), jax.jit(fun)
    for keep in keeps[1:]:
        assert_same(fused(*args, keep), plain(*args, keep), may_vanish=not keep.any())
    assert "depend on a mask" in messages(fused, *args, keeps[0], kind="applied")
    assert products_outside_loops(fused, *args, keeps[0]) == left
    return fused


def flattened(p, x, keep):
    logits = logits_of(p, x).reshape(-1, VOCABULARY)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, LABELS.ravel())
    return jnp.sum(losses * keep.ravel())


def one_hot(p, x, keep):
    labels = jax.nn.one_hot(jnp.where(keep, LABELS, -100), VOCABULARY)
    return (optax.softmax_cross_entropy(logits_of(p, x), labels) * keep).sum()


LOSSES = {
    "where": lambda p, x, keep: jnp.where(keep, losses_of(p, x), 0).sum() / (1 + keep.sum()),
    "where not": lambda p, x, keep: jnp.where(~keep, 3.0, losses_of(p, x)).mean(),
    "times a bool": lambda p, x, keep: (keep * losses_of(p, x)).sum(),
    "two masks": lambda p, x, keep: (losses_of(p, x) * (keep * 1.0 * (LABELS > 2))).sum(),
    "sum where": lambda p, x, keep: losses_of(p, x).sum(where=keep),
    "max where": lambda p, x, keep: losses_of(p, x).max(where=keep, initial=0),
    "dot": lambda p, x, keep: jnp.einsum("bt,bt->", losses_of(p, x), keep.astype(float)),
    "for each sequence": lambda p, x, keep: jnp.tanh((losses_of(p, x) * keep).sum(1) / 9).sum(),
    "advantages": lambda p, x, keep: (losses_of(p, x) * x[:, :1, 0] * keep).sum(),
    "wide": lambda p, x, keep: ((logits_of(p, x) - 1) ** 2 * keep[..., None]).mean(),
    "time first": lambda p, x, keep: (losses_of(p, x).T * keep.T).sum(),
    "whole sequences": lambda p, x, keep: jnp.where(keep[:, 0], losses_of(p, x).sum(1), 0).sum(),
    "checkpoint": lambda p, x, keep: (jax.checkpoint(losses_of)(p, x) * keep).sum(),
    "flattened": flattened,
    "one hot": one_hot,
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_masked_loss_and_its_gradient_run_on_the_kept_rows(name):
    skips_all(jax.value_and_grad(LOSSES[name], (0, 1)), PARAMS, X, left=name == "dot")


@pytest.mark.parametrize("name", ["where", "for each sequence", "checkpoint"])
def test_on_a_gpu_a_branch_takes_the_place_of_the_loop(name):
    fused = skips_all(jax.value_and_grad(LOSSES[name]), PARAMS, X, passes=[SkipAsOnAGpu()])
    assert not count(fused, PARAMS, X, KEEPS[0], name="while")


@pytest.mark.parametrize("passes", [SKIP, [SkipAsOnAGpu()]], ids=["loop", "branch"])
def test_a_prime_number_of_rows(passes):
    loss = lambda w, x, keep: jnp.where(keep, jnp.tanh(x @ w).sum(1), 0).sum() ** 2
    skips_all(
        jax.grad(loss),
        normal(3, 7),
        normal(97, 3),
        keeps=masks(97),
        passes=passes,
        left=2 * (passes is SKIP),
    )


@pytest.mark.parametrize("scaled", ["before", "after"])
def test_weights_that_the_batch_brings(scaled):
    def loss(params, x, weights):
        if scaled == "before":
            return (losses_of(params, x) * (weights / weights.sum())).sum()
        return (losses_of(params, x) * weights).sum() / weights.sum()

    keeps = [keep * normal(BATCH, LENGTH) ** 2 for keep in KEEPS if keep.any()]
    fused = skips_all(jax.value_and_grad(loss), PARAMS, X, keeps=keeps)
    for weights in (0 * keeps[0], keeps[0].at[0, 0].set(jnp.nan)):
        assert jnp.isnan(fused(PARAMS, X, weights)[0])


def test_the_dropped_rows_are_not_computed():
    poisoned = jnp.where(KEEPS[1][..., None], X, jnp.nan)
    fused = jaxfuse.fuse(jax.grad(LOSSES["where"]), passes=SKIP, strict=True)
    assert jnp.isnan(jax.grad(LOSSES["where"])(PARAMS, poisoned, KEEPS[1])["w"]).all()
    assert_same(fused(PARAMS, poisoned, KEEPS[1]), jax.tree.map(jnp.zeros_like, PARAMS))


def test_a_nan_in_a_kept_row_stays_and_a_skipped_row_makes_none():
    loss = lambda p, x, keep: (jnp.log(jnp.exp(logits_of(p, x)).sum(-1)) * keep).sum()
    fused = skips_all(jax.value_and_grad(loss), PARAMS, X)
    value, grads = fused(PARAMS, X.at[-1, -1].set(jnp.nan), KEEPS[2])
    assert jnp.isnan(value) and jnp.isnan(grads["head"]).all()


def test_one_compilation_serves_every_mask(caplog):
    fused = jaxfuse.fuse(jax.grad(LOSSES["where"]), passes=SKIP, strict=True)
    with jax.log_compiles():
        for keep in KEEPS:
            fused(PARAMS, X, keep)
    assert caplog.text.count("Finished XLA compilation") == 1


def test_dropout_keeps_its_draws():
    def loss(params, x, key, keep):
        hidden = jnp.tanh(x @ params["w"]) * jax.random.bernoulli(key, 0.8, x.shape)
        return (jax.nn.logsumexp(hidden @ params["head"], -1) * keep).sum()

    skips_all(jax.grad(loss), PARAMS, X, jax.random.key(3))


def test_sums_of_a_narrow_type_are_taken_in_float32():
    loss = lambda w, x, keep: jnp.where(keep[:, None], x @ w, 0).astype(float).sum()
    ones = functools.partial(jnp.ones, dtype=jnp.bfloat16)
    args = ones((2, 3)), ones((4096, 2)), jnp.arange(4096) % 4 > 0
    assert (skips_all(jax.grad(loss), *args[:2], keeps=args[2:])(*args) == 3072).all()


def test_masks_inside_an_accumulation_loop():
    def step(params, x, keep):
        grad = lambda total, k: (total + jax.grad(LOSSES["where"])(params, x, k)["head"], None)
        return lax.scan(grad, 0 * params["head"], jnp.stack([keep, ~keep]))[0]

    skips_all(step, PARAMS, X)


def test_shifted_labels():
    def loss(head, x, weights):
        logits = (x @ head)[:, :-1]
        return (jax.nn.logsumexp(logits, -1) * weights[:, 1:]).sum()

    keeps = [each * 1.0 for each in masks(2, 64)]
    skips_all(jax.grad(loss), normal(4, 512), normal(2, 64, 4), keeps=keeps, left=1)


@pytest.mark.parametrize(
    "pick",
    [
        lambda logits, at: jnp.take_along_axis(logits, at[..., None], 1),
        lambda logits, at: logits[jnp.arange(BATCH)[:, None], at],
        lambda logits, at: logits[:, at[0]],
        lambda logits, at: logits.at[:, at[0] + 4].get(mode="clip"),
    ],
    ids=["along an axis", "indexed", "shared", "out of range"],
)
def test_a_gather_of_few_rows(pick):
    loss = lambda params, x, at: jax.nn.logsumexp(pick(logits_of(params, x), at), -1).sum()
    positions = [jnp.array([[0, 5], [2, 2], [-1, 3], [4, 1]]), jnp.zeros((4, 2), int)]
    skips_all(jax.value_and_grad(loss), PARAMS, X, keeps=positions)


EXPERTS = {"up": normal(4, WIDTH, 7) / 2, "down": normal(4, 7, WIDTH) / 2}
MIXTURE = {"router": normal(WIDTH, 4), **EXPERTS}


def all_experts(p, x):
    return jnp.einsum(
        "btef,efd->bted", jax.nn.gelu(jnp.einsum("btd,edf->btef", x, p["up"])), p["down"]
    )


def best_two(p, x):
    best, chosen = lax.top_k(x @ p["router"], 2)
    return jax.nn.softmax(best), chosen


def weighed(shares):
    return lambda p, x: (all_experts(p, x) * shares(p, x)[..., None]).sum(2)


def by_one_hot(p, x):
    gates, chosen = best_two(p, x)
    return (gates[..., None] * jax.nn.one_hot(chosen, 4)).sum(-2)


def renormalized(p, x):
    shares = jax.nn.softmax(x @ p["router"]) * jax.nn.one_hot(best_two(p, x)[1], 4).sum(-2)
    return shares / shares.sum(-1, keepdims=True)


def by_threshold(p, x):
    scores = x @ p["router"]
    return jnp.where(scores >= lax.top_k(scores, 2)[0][..., 1:], jax.nn.softmax(scores), 0)


def one_by_one(p, x):
    expert = lambda e: jax.nn.gelu(x @ p["up"][e]) @ p["down"][e]
    gates, chosen = best_two(p, x)
    return sum(expert(e) * (gates * (chosen == e)).sum(-1, keepdims=True) for e in range(4))


def gathered(p, x):
    gates, chosen = best_two(p, x)
    return (jnp.take_along_axis(all_experts(p, x), chosen[..., None], 2) * gates[..., None]).sum(2)


LAYERS = {
    "one hot": weighed(by_one_hot),
    "renormalized": weighed(renormalized),
    "threshold": weighed(by_threshold),
    "einsum": lambda p, x: jnp.einsum("bted,bte->btd", all_experts(p, x), by_one_hot(p, x)),
    "one by one": one_by_one,
    "gathered": gathered,
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_expert_runs_on_the_tokens_that_picked_it(name):
    loss = lambda p, x: jnp.sqrt(((x + LAYERS[name](p, x)) ** 2).mean())
    fused = matches_jit(jax.value_and_grad(loss, (0, 1)), MIXTURE, X, passes=SKIP)
    wide = [
        eqn for eqn, scope in equations(fused, MIXTURE, X, name="dot_general") if not scope.parents
    ]
    assert not any(7 in var.aval.shape for eqn in wide for var in (*eqn.invars, *eqn.outvars))


def test_experts_in_checkpointed_layers_under_scan():
    def loss(layers, x):
        layer = jax.checkpoint(lambda x, p: (x + LAYERS["one hot"](p, x), None))
        return (lax.scan(layer, x, layers)[0] ** 2).mean()

    layers = jax.tree.map(lambda w: jnp.stack([w, -w]), MIXTURE)
    fused = matches_jit(jax.value_and_grad(loss), layers, X, passes=SKIP)
    assert count(fused, layers, X, name="while") == 2


def branch(w, x):
    return jnp.tanh(x @ w["w"].T) @ w["w"]


BRANCHED = {
    "cond": lambda w, x, go: lax.cond(go, functools.partial(branch, w), jnp.negative, x),
    "else": lambda w, x, go: lax.cond(~go, jnp.negative, functools.partial(branch, w), x),
    "switch": lambda w, x, go: lax.switch(
        go + (x[0] > 0) * 1, [jnp.sin, functools.partial(branch, w), lambda x: x @ w["w"]], x
    ),
}


@pytest.mark.parametrize("name", BRANCHED)
@pytest.mark.parametrize("differentiated", [False, True], ids=["forward", "gradient"])
def test_a_branch_under_vmap_runs_on_its_own_rows_with_one_copy_of_the_weights(
    name, differentiated
):
    fun = lambda w, x, go: jnp.sin(jax.vmap(BRANCHED[name], (None, 0, 0))(w, x, go)).sum()
    args = {"w": normal(WIDTH, WIDTH) / 2}, normal(24, WIDTH)
    fun = jax.value_and_grad(fun, (0, 1)) if differentiated else fun
    fused = skips_all(fun, *args, keeps=masks(24))
    copies = re.findall(rf"\[(\d+),{WIDTH},{WIDTH}\]", str(fused.trace(*args, masks(24)[0]).jaxpr))
    assert {*copies} <= {"1"}


def test_a_branch_that_draws_and_loops():
    def reset(w, key):
        start = jax.random.normal(key, (WIDTH,))
        return lax.fori_loop(0, 3, lambda _, x: jax.nn.relu(x @ w) - 0.1, start)

    one = lambda w, x, key, done: lax.cond(done, lambda: reset(w, key), lambda: x)
    args = normal(WIDTH, WIDTH), normal(24, WIDTH), jax.random.split(jax.random.key(0), 24)
    skips_all(jax.vmap(one, (None, 0, 0, 0)), *args, keeps=masks(24))


def z_loss(p, x, weights):
    logits = logits_of(p, x)
    return (logits[..., 0] * weights).sum() + (jax.nn.logsumexp(logits, -1) ** 2).mean()


def mixed(p, x, weights):
    logits = logits_of(p, x)
    return (jnp.tanh(logits - logits.mean((0, 1))).sum(-1) * weights).sum()


def weighted(p, x, weights):
    return (losses_of(p, x) * weights).sum()


@pytest.mark.parametrize(
    ("fun", "reason"),
    [
        (jax.value_and_grad(weighted, (0, 2)), "reads them too for a gradient"),
        (jax.value_and_grad(z_loss), "reads them too"),
        (jax.value_and_grad(mixed), "reduce_sum reads them too"),
        (lambda p, x, w: ((each := losses_of(p, x)), (each * w).sum()), "they are returned"),
    ],
    ids=["trained weights", "a term on all rows", "rows that mix", "returned"],
)
def test_rows_that_something_still_reads_are_computed(fun, reason):
    args = PARAMS, X, KEEPS[0] * 1.0
    fused = matches_jit(fun, *args, passes=SKIP)
    [declined] = findings(fused, *args, kind="declined")
    assert reason in declined.message and declined.line[0] == __file__
    assert products_outside_loops(fused, *args) >= 2
    assert count(matches_jit(jax.grad(weighted), *args, passes=SKIP), *args, name="while")


def test_a_straight_through_gate_gets_the_gradient_of_every_expert():
    def shares(p, x):
        soft = jax.nn.softmax(x @ p["router"])
        return jax.nn.one_hot(soft.argmax(-1), 4) + soft - lax.stop_gradient(soft)

    grad = jax.grad(lambda p, x: jnp.sin(weighed(shares)(p, x)).sum())
    assert not count(matches_jit(grad, MIXTURE, X, passes=SKIP), MIXTURE, X, name="while")


def test_zero_over_zero_in_a_dropped_row_stays_a_nan():
    def fun(params, x, keep):
        logits = logits_of(params, x) * keep[..., None]
        return jnp.tanh(logits / jnp.abs(logits).sum(-1, keepdims=True)) @ params["head"].T

    fused = skips_all(fun, PARAMS, X, keeps=KEEPS[2:], left=1)
    assert jnp.isnan(fused(PARAMS, X, KEEPS[1])).all()


def test_an_effect_sees_all_rows():
    seen = []

    def loss(params, x, keep):
        hidden = jnp.tanh(x @ params["w"])
        jax.debug.callback(seen.append, hidden)
        return (jax.nn.logsumexp(hidden @ params["head"], -1) * keep).sum()

    skips_all(loss, PARAMS, X, keeps=KEEPS[:1], left=1)
    jax.effects_barrier()
    assert_same(*map(jnp.asarray, seen))


def test_under_a_transformation_it_declines():
    fused = jaxfuse.fuse(weighted, passes=SKIP, strict=True)
    args = PARAMS, X, KEEPS[0] * 1.0
    assert_same(jax.grad(fused, (0, 2))(*args), jax.grad(weighted, (0, 2))(*args))
    assert count(fused, *args, name="while")


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("passes", [SKIP, [SkipAsOnAGpu()]], ids=["loop", "branch"])
@pytest.mark.parametrize("name", ["where", "for each sequence"])
def test_each_device_skips_its_own_rows(kind, passes, name):
    mesh = jax.make_mesh((2, 2), ("d", "m"), (kind,) * 2)
    on = lambda x, *spec: jax.device_put(x, NamedSharding(mesh, P(*spec)))

    def loss(head, x, keep):
        losses = jax.nn.logsumexp(x @ head, -1)
        total = jnp.where(keep, losses, 0).sum(1)
        return (total if name == "where" else jnp.tanh(total / 9)).sum()

    with jax.set_mesh(mesh):
        args, keeps = (on(normal(WIDTH, 8), None, "m"), on(X, "d")), [on(k, "d") for k in KEEPS]
        fused = skips_all(jax.value_and_grad(loss, (0, 1)), *args, keeps=keeps, passes=passes)
        assert not read_figures(fused.lower(*args, keeps[0]).compile()).collectives_in_loops
        assert "Of 6 rows on each device" in messages(fused, *args, keeps[0], kind="applied")


def test_experts_on_a_mesh(mesh):
    grad = jax.grad(lambda p, x: jnp.sin(LAYERS["one hot"](p, x)).sum() ** 2, (0, 1))
    args = place(MIXTURE, mesh), place(X, mesh, P("d"))
    fused = matches_jit(grad, *args, passes=SKIP)
    assert "4 groups on each device" in messages(fused, *args, kind="applied")
    assert not read_figures(fused.lower(*args).compile()).collectives_in_loops


@pytest.mark.parametrize("checks", [True, False])
@pytest.mark.parametrize("passes", [SKIP, [SkipAsOnAGpu()]], ids=["loop", "branch"])
def test_inside_a_shard_map(mesh, checks, passes):
    def grad(head, x, keep):
        loss = lambda head: jnp.where(keep, jax.nn.logsumexp(x @ head, -1), 0).sum()
        return lax.pmean(jax.value_and_grad(loss)(head), "d")

    specs = P(), P("d"), P("d")
    mapped = jax.shard_map(grad, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=checks)
    skips_all(mapped, PARAMS["head"], X, passes=passes)


def shapes(build):
    step, *args = build()
    return step, *jax.eval_shape(lambda: args)


@pytest.mark.parametrize("name", ["masked_tokens", "completions", "dense_experts", "rare_branch"])
def test_it_is_on_by_default_and_reports_the_masks_line_and_share(name):
    step, *args = shapes(getattr(masked, name))
    found = findings(jaxfuse.fuse(step, donate=True, strict=True), *args, kind="applied")
    shares = [each for each in found if "FLOPs depend on a mask" in each.message]
    assert sum(int(each.message.split("%")[0]) for each in shares) > 90
    assert {each.line[0] for each in shares} == {masked.__file__}


def dropped_paths(params, x, key):
    keep = jax.random.bernoulli(key, 0.95, (len(x), 1))
    return ((x + keep * masked.mlp(params, x)) ** 2).mean() ** 0.5


def scaled(params, x, scale):
    return ((masked.mlp(params, x) * scale) ** 2).mean(0).max()


@pytest.mark.parametrize(
    ("loss", "last"),
    [(dropped_paths, jax.random.key(0)), (scaled, normal(256))],
    ids=["mostly kept", "a scale"],
)
def test_by_default_it_leaves_what_would_not_gain(loss, last):
    args = masked.mlp_weights(0, 256), jax.ShapeDtypeStruct((2048, 256), "float32"), last
    assert not count(jaxfuse.fuse(jax.grad(loss), strict=True), *args, name="while")


def test_a_limit_gets_smaller_tiles_and_still_skips():
    step = jax.grad(lambda head, x, keep: jnp.cumsum(jnp.sin(x @ head), -1).max(-1).sum(where=keep))
    args = jax.eval_shape(lambda: (normal(256, 8192), normal(4096, 256), jnp.ones(4096, bool)))
    usual = read_figures(jaxfuse.fuse(step, donate=True).lower(*args).compile())
    limit = usual.peak_bytes - usual.temporary_bytes // 8
    fused = jaxfuse.fuse(step, donate=True, memory_limit=limit, strict=True)
    assert read_figures(fused.lower(*args).compile()).peak_bytes <= limit
    assert "depend on a mask" in messages(fused, *args, kind="applied")


def test_after_forced_tiles_it_skips_inside_each():
    step, *args = shapes(masked.masked_tokens)
    fused = jaxfuse.fuse(step, passes=[jaxfuse.SkipMasked(), jaxfuse.TileRows(2)], strict=True)
    [(_, scope)] = equations(fused, *args, name="while")
    assert scope.parents[-1].primitive.name == "scan"
