"""The steps of `benchmarks.workloads`, with each rewrite done by hand."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import P, lax

from benchmarks import workloads as w


def summed_over_tiles(f, count, *rows):
    """`f` returns (summed, kept): the first is added up over tiles of `rows`, the second rejoined."""
    rows = [a.reshape(count, -1, *a.shape[1:]) for a in rows]
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(f, *(a[0] for a in rows))[0])

    def add(total, tile):
        summed, kept = f(*tile)
        return jax.tree.map(jnp.add, total, summed), kept

    total, kept = lax.scan(add, zeros, rows)
    return total, jax.tree.map(lambda a: lax.collapse(a, 0, 2), kept)


def tiled_head(count=8):
    """The loss and its gradients, a tile of tokens at a time. Nothing is recomputed."""

    def forward(hidden, table, labels, weights):
        def tile(hidden, *rest):
            loss, (d_hidden, d_table) = jax.value_and_grad(w.token_loss, (0, 1))(
                hidden, table, *rest
            )
            return (loss, d_table), d_hidden

        (loss, d_table), d_hidden = summed_over_tiles(tile, count, hidden, labels, weights)
        return loss, (d_hidden, d_table)

    head = jax.custom_vjp(w.token_loss)
    head.defvjp(forward, lambda grads, ct: (*(ct.astype(g.dtype) * g for g in grads), None, None))
    return head


def microbatched(loss, count=8):
    """The whole forward and backward pass, a tile of the batch at a time."""
    tile = lambda params: lambda *rows: (jax.value_and_grad(loss)(params, *rows), None)
    return lambda params, *rows: summed_over_tiles(tile(params), count, *rows)[0]


def head_tiled_in_each_shard(mesh):
    local = lambda *args: lax.psum(tiled_head()(*args), "d")
    specs = P("d"), P(), P("d"), P("d")
    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=False)


def branch(keep, layer, x, weights):
    return lax.cond(keep, layer, lambda x, _: x, x, weights)


def multisteps():
    """The optimizer runs in a `cond`, on every eighth call."""
    loss, params, tokens = w.language_model(256, 4, 2, 32)
    tx, zeros = optax.contrib.muon(1e-3), lambda t: jax.tree.map(jnp.zeros_like, t)

    def step(state, tokens):
        inner, mean, i = state
        mean = jax.tree.map(
            lambda m, g: m + (g - m) / (i + 1), mean, jax.grad(loss)(inner[0], tokens)
        )
        emit = lambda inner, mean: (w.apply(tx, inner, mean), zeros(mean))
        return *lax.cond(i == 7, emit, lambda *same: same, inner, mean), (i + 1) % 8

    return step, ((params, tx.init(params)), zeros(params), jnp.int32(0)), tokens


def scanned():
    """Abstract. Each layer is updated inside the backward loop."""
    tx = optax.adamw(1e-3)

    def update_in_backward(state, x):
        params, (adam, *rest) = state
        out, inputs = lax.scan(lambda x, p: (w.residual_mlp(x, p), x), x, params)

        def layer(carry, i):
            cotangent, stacked = carry
            # Without both barriers XLA:CPU copies the stacked arrays on every iteration.
            p, mu, nu = lax.optimization_barrier(jax.tree.map(lambda a: a[i], stacked))
            cotangent, grads = jax.vjp(w.residual_mlp, inputs[i], p)[1](cotangent)
            p, (new, *_) = w.apply(tx, (p, (adam._replace(mu=mu, nu=nu), *rest)), grads)
            rows = lax.optimization_barrier((p, new.mu, new.nu))
            return (cotangent, jax.tree.map(lambda a, row: a.at[i].set(row), stacked, rows)), None

        start = 2 * out / out.size, (params, adam.mu, adam.nu)
        (_, (params, mu, nu)), _ = lax.scan(layer, start, jnp.arange(len(inputs)), reverse=True)
        return params, (adam._replace(count=adam.count + 1, mu=mu, nu=nu), *rest)

    return update_in_backward, *w.scanned()[1:]


def unrolled(early):
    """Abstract. Each block is updated before the backward pass goes on, or all of them after it."""
    _, state, tokens = w.unrolled()
    tx = optax.adamw(1e-3)
    layers = {
        "Embed_0": nn.Embed(w.VOCAB, 1024), **{f"Block_{i}": w.Block(1024) for i in range(8)},
        "LayerNorm_0": nn.LayerNorm(), "Dense_0": nn.Dense(w.VOCAB),
    }  # fmt: skip

    def in_turn(states, tokens):
        x, pullbacks, trained = tokens, {}, {}
        for name, layer in layers.items():
            x, pullbacks[name] = jax.vjp(layer.apply, states[name][0], x)
        labels = jnp.roll(tokens, -1, axis=1)
        cotangent = jax.grad(
            lambda x: optax.softmax_cross_entropy_with_integer_labels(x, labels).mean()
        )(x)
        for name in reversed(layers):
            grads, cotangent = pullbacks[name](cotangent)
            trained[name] = w.apply(tx, states[name], grads)
            if name != "Embed_0":
                trained[name], cotangent = lax.optimization_barrier((trained[name], cotangent))
        return trained

    def afterwards(state, tokens):
        loss = w.language_model(1024, 8, 1, 256, abstract=True)[0]
        return w.apply(tx, state, lax.optimization_barrier(jax.grad(loss)(state[0], tokens)))

    states = {
        n: ({"params": p}, jax.eval_shape(tx.init, {"params": p}))
        for n, p in state[0]["params"].items()
    }
    return (in_turn, states, tokens) if early else (afterwards, state, tokens)


def packed_psums(mesh, leaves_a_bucket=20):
    def packed(grads, _):
        starts = range(0, len(grads), leaves_a_bucket)
        buckets = [jnp.concatenate(grads[i : i + leaves_a_bucket]) for i in starts]
        return [g for bucket in buckets for g in jnp.split(lax.pmean(bucket, "d"), leaves_a_bucket)]

    step = jax.shard_map(packed, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    return step, *w.many_psums(mesh, abstract=True)[1:]
