"""Steps that compute rows or blocks which a mask then throws away, each beside the fix by hand.

Each builder returns `(step, state, batch)` with `step(state, batch) -> state`. `kept` is the share
of the rows that the batch's mask keeps: it changes the data, never the program.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import workloads as w
from benchmarks.experts.patterns import cross_entropy, integers, normal


def over_kept_tiles(keep, size, visit, start):
    """Folds `visit(carry, rows)` over tiles of row numbers, until all kept rows have been in one.

    The last tile is filled up with other rows. `size` divides the number of rows.
    """
    order = jnp.argsort(~keep, stable=True)
    tile = lambda i, carry: visit(carry, lax.dynamic_slice_in_dim(order, i * size, size))
    return lax.fori_loop(0, (keep.sum() + size - 1) // size, tile, start)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def kept_sum(f, size, weights, x, labels, scales):
    """`(f(weights, x, labels) * scales).sum()`, with no work for the rows whose scale is zero."""
    return _kept_sum_with_gradients(f, size, weights, x, labels, scales)[0]


def _kept_sum_with_gradients(f, size, weights, x, labels, scales):
    def visit(carry, rows):
        part = lambda weights, x: (f(weights, x, labels[rows]) * scales[rows]).sum()
        value, (d_weights, d_x) = jax.value_and_grad(part, (0, 1))(weights, x[rows])
        return carry[0] + value, (carry[1][0] + d_weights, carry[1][1].at[rows].set(d_x))

    return over_kept_tiles(
        scales != 0, size, visit, (0.0, (jnp.zeros_like(weights), jnp.zeros_like(x)))
    )


kept_sum.defvjp(
    _kept_sum_with_gradients, lambda f, size, grads, g: (g * grads[0], g * grads[1], None, None)
)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def kept_rows(f, size, weights, x, keep):
    """`where(keep[:, None], f(weights, x), 0)` for an `f` that keeps the shape. Backward redoes a tile."""
    visit = lambda out, rows: out.at[rows].set(f(weights, x[rows]))
    return jnp.where(keep[:, None], over_kept_tiles(keep, size, visit, jnp.zeros_like(x)), 0)


def _kept_rows_backward(f, size, saved, g):
    weights, x, keep = saved

    def visit(grads, rows):
        d_weights, d_x = jax.vjp(f, weights, x[rows])[1](jnp.where(keep[rows, None], g[rows], 0))
        return jax.tree.map(jnp.add, grads[0], d_weights), grads[1].at[rows].set(d_x)

    return *over_kept_tiles(keep, size, visit, jax.tree.map(jnp.zeros_like, (weights, x))), None


kept_rows.defvjp(lambda f, size, *args: (kept_rows(f, size, *args), args), _kept_rows_backward)


def mlp(p, x):
    return jax.nn.gelu(x @ p["up"]) @ p["down"]


def mlp_weights(seed, width, *each):
    up, down = (*each, width, 4 * width), (*each, 4 * width, width)
    return {"up": normal(seed, *up, scale=width**-0.5), "down": normal(seed + 1, *down, scale=0.03)}


def head_training(head_loss, batch):
    def loss(params, batch):
        x = params["table"][batch["tokens"]]
        return head_loss(params["table"], x + mlp(params["mlp"], x), batch)

    params = {"table": normal(0, 16384, 256, scale=0.06), "mlp": mlp_weights(1, 256)}
    return w.training(loss, params, {"tokens": integers(3, 16384, 8, 512), **batch})


def token_losses(table, hidden, labels):
    return cross_entropy(hidden @ table.T, labels)


def kept_token_losses(table, hidden, labels, scales):
    return kept_sum(
        token_losses, 128, table, lax.collapse(hidden, 0, 2), labels.ravel(), scales.ravel()
    )


def masked_tokens(by_hand=False, kept=0.15):
    """A masked language model: scattered tokens have a label, and the others have -100."""

    def head(table, hidden, batch):
        keep, labels = batch["labels"] >= 0, jnp.maximum(batch["labels"], 0)
        if by_hand:
            return kept_token_losses(table, hidden, labels, keep / keep.sum())
        return jnp.where(keep, token_losses(table, hidden, labels), 0).sum() / keep.sum()

    labels = jnp.where(integers(4, 1000, 8, 512) < 1000 * kept, integers(5, 16384, 8, 512), -100)
    return head_training(head, {"labels": labels})


def completions(by_hand=False, kept=0.35):
    """Fine-tuning on answers: the batch brings float weights, zero on prompts and on padding."""

    def head(table, hidden, batch):
        labels, weights = batch["labels"], batch["weights"]
        if by_hand:
            return kept_token_losses(table, hidden, labels, weights / weights.sum())
        return (token_losses(table, hidden, labels) * weights).sum() / weights.sum()

    length = round(512 * kept)
    since_prompt = jnp.arange(512) - integers(4, 513 - length, 8, 1)
    weights = jnp.float32((since_prompt >= 0) & (since_prompt < length))
    return head_training(head, {"labels": integers(5, 16384, 8, 512), "weights": weights})


def dense_experts(by_hand=False):
    """A mixture of experts as it is first written: all 8 see every token, and the best 2 count."""

    def layer(p, x):
        best, chosen = lax.top_k(x @ p["router"], 2)
        picks = jax.nn.one_hot(chosen, 8)
        shares = (jax.nn.softmax(best)[..., None] * picks).sum(1)
        if by_hand:
            each = lambda expert: kept_rows(mlp, 128, expert[0], x, expert[1])
            outputs = lax.map(each, (p["experts"], picks.any(1).T))
        else:
            outputs = jax.vmap(mlp, (0, None))(p["experts"], x)
        return x + jnp.einsum("etd,te->td", outputs, shares)

    def loss(layers, x):
        for p in layers:
            x = layer(p, x)
        return (x**2).mean()

    layers = [
        {"router": normal(n, 256, 8, scale=0.1), "experts": mlp_weights(n + 1, 256, 8)}
        for n in (0, 5)
    ]
    return w.training(loss, layers, normal(9, 2048, 256))


def rare_branch(by_hand=False, kept=0.05):
    """`cond` under `vmap` runs both sides for all rows, and copies the weights for each row.

    Here it is an expensive reset of a few environments.
    """

    def reset(p, x):
        return lax.fori_loop(0, 4, lambda _, x: jnp.tanh(mlp(p, x)), x)

    def step(state, done):
        p, worlds = state
        if by_hand:
            return p, jnp.where(done[:, None], kept_rows(reset, 64, p, worlds, done), 0.9 * worlds)
        one = lambda done, x: lax.cond(done, partial(reset, p), lambda x: 0.9 * x, x)
        return p, jax.vmap(one)(done, worlds)

    return step, (mlp_weights(0, 96), normal(2, 2048, 96)), integers(3, 1000, 2048) < 1000 * kept


def attend(q, k, v, seen):
    return jax.nn.softmax(jnp.where(seen, q @ k.mT / 8, -1e30)) @ v


def attention_training(mix, **batch):
    def loss(layers, batch):
        x = batch["x"]
        for p in layers:
            q, k, v = (x @ p["in"]).reshape(-1, 3, 4, 64).transpose(1, 2, 0, 3)
            x = x + mix(q, k, v, batch).swapaxes(0, 1).reshape(x.shape) @ p["out"]
        return (x**2).mean()

    layers = [
        {"in": normal(n, 256, 768, scale=0.06), "out": normal(n + 1, 256, 256, scale=0.06)}
        for n in (0, 2)
    ]
    return w.training(loss, layers, {"x": normal(4, 4096, 256), **batch})


def banded(by_hand=False, window=4096):
    """Causal attention over 4,096 tokens, each of which sees the last `window`.

    By hand: a tile of queries reads only the keys that one of them sees.
    """

    def seen(queries, keys):
        behind = queries[:, None] - keys
        return (behind >= 0) & (behind < window)

    def whole(q, k, v, _):
        return attend(q, k, v, seen(jnp.arange(4096), jnp.arange(4096)))

    def one_head(q, k, v):
        def tile(a, b):
            low = max(a - window + 1, 0) // 64 * 64
            part = lambda *args: attend(*args, seen(jnp.arange(a, b), jnp.arange(low, b)))
            return jax.checkpoint(part, prevent_cse=False)(q[a:b], k[low:b], v[low:b])

        return jnp.concatenate([tile(a, a + 256) for a in range(0, 4096, 256)])

    tiled = lambda q, k, v, _: lax.map(lambda head: one_head(*head), (q, k, v))
    return attention_training(tiled if by_hand else whole)


def packed(by_hand=False, documents=8):
    """Causal attention within documents, whose ends the batch brings as segment ids.

    By hand: each tile of queries loops over the tiles of keys from its first document's start on.
    A softmax is streamed through them, and the backward pass starts from its logsumexp.
    """
    size = 256
    cut = lambda a, i: lax.dynamic_slice_in_dim(a, i * size, size, a.ndim // 2)
    add = lambda a, i, part: lax.dynamic_update_slice_in_dim(a, cut(a, i) + part, i * size, 1)

    def seen(rows, keys, ids_of_rows, ids_of_keys):
        return (rows[:, None] >= keys) & (ids_of_rows[:, None] == ids_of_keys)

    def scores(q, k, ids, i, j):
        at = jnp.arange(size)
        mask = seen(i * size + at, j * size + at, cut(ids, i), cut(ids, j))
        return jnp.where(mask, cut(q, i) @ cut(k, j).mT / 8, -1e30)

    def over_keys(ids, i, visit, start):
        return lax.fori_loop(jnp.searchsorted(ids, ids[i * size]) // size, i + 1, visit, start)

    def forward(q, k, v, ids):
        def rows(i):
            def visit(j, carry):
                out, total = carry
                s = scores(q, k, ids, i, j)
                new = jnp.logaddexp(total, jax.nn.logsumexp(s, -1, keepdims=True))
                return out * jnp.exp(total - new) + jnp.exp(s - new) @ cut(v, j), new

            return over_keys(
                ids, i, visit, (jnp.zeros_like(cut(q, i)), jnp.full((4, size, 1), -1e30))
            )

        out, total = (
            lax.collapse(a.swapaxes(0, 1), 1, 3) for a in lax.map(rows, jnp.arange(4096 // size))
        )
        return out, (q, k, v, ids, out, total)

    def backward(saved, g):
        q, k, v, ids, out, total = saved
        delta = (g * out).sum(-1, keepdims=True)

        def visit(i, j, grads):
            p = jnp.exp(scores(q, k, ids, i, j) - cut(total, i))
            d = p * (cut(g, i) @ cut(v, j).mT - cut(delta, i)) / 8
            parts = d @ cut(k, j), d.mT @ cut(q, i), p.mT @ cut(g, i)
            return tuple(map(add, grads, (i, j, j), parts))

        rows = lambda i, grads: over_keys(ids, i, partial(visit, i), grads)
        return *lax.fori_loop(0, 4096 // size, rows, (jnp.zeros_like(q),) * 3), None

    streamed = jax.custom_vjp(lambda *args: forward(*args)[0])
    streamed.defvjp(forward, backward)

    def mix(q, k, v, batch):
        ids, at = batch["ids"], jnp.arange(4096)
        return streamed(q, k, v, ids) if by_hand else attend(q, k, v, seen(at, at, ids, ids))

    ends = np.random.default_rng(0).choice(4096, documents - 1, replace=False)
    return attention_training(mix, ids=(jnp.arange(4096)[:, None] > ends).sum(1))
