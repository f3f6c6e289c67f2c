"""Steps from other fields that build far more than they read, each beside the fix by hand.

Each builder returns `(step, state, batch)` with `step(state, batch) -> state`.
"""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import lax

from benchmarks import workloads as w
from benchmarks.experts.patterns import cross_entropy, in_tiles, integers, normal

training = partial(w.training, tx=optax.sgd(0.1))
redone = partial(jax.checkpoint, prevent_cse=False)


def gp_variance(by_hand=False):
    """A sparse Gaussian process builds the batch's covariance, and reads its diagonal.

    By hand: only the diagonal.
    """
    points, inducing = 4096, 64

    def loss(p, batch):
        x, y = batch

        def kernel(a, b):
            a, b = a / jnp.exp(p["length"]), b / jnp.exp(p["length"])
            return jnp.exp(p["height"] + a @ b.T - (a**2).sum(1)[:, None] / 2 - (b**2).sum(1) / 2)

        factor = jnp.linalg.cholesky(kernel(p["z"], p["z"]) + 1e-2 * jnp.eye(inducing))
        a = jax.scipy.linalg.solve_triangular(factor, kernel(p["z"], x), lower=True)
        b = jnp.tril(p["root"]).T @ a
        if by_hand:
            variance = jnp.exp(p["height"]) - (a**2).sum(0) + (b**2).sum(0)
        else:
            variance = jnp.diag(kernel(x, x) - a.T @ a + b.T @ b)
        kl = ((jnp.tril(p["root"]) ** 2).sum() + p["mean"] @ p["mean"]) / 2 - jnp.log(
            jnp.diag(p["root"])
        ).sum()
        return ((y - p["mean"] @ a) ** 2 + variance).mean() + kl / points

    params = {
        "z": normal(0, inducing, 4),
        "mean": normal(1, inducing),
        "root": 0.5 * jnp.eye(inducing),
        "length": jnp.zeros(4),
        "height": jnp.float32(0),
    }
    return training(loss, params, (normal(2, points, 4), normal(3, points)))


def outer_product_mean(by_hand=False):
    """All pairs' outer products, averaged over sequences and then projected.

    By hand: with few sequences, project one side first, so that the outer products never exist.
    """
    sequences, residues, inner, width = 16, 128, 32, 32

    def loss(params, batch):
        msa, bins = batch
        pair = 0
        for p in params["blocks"]:
            msa = msa + jnp.tanh(msa @ p["mix"])
            left, right = msa @ p["left"], msa @ p["right"]
            if by_hand:
                new = jnp.einsum(
                    "sic,sjcf->ijf", left, jnp.einsum("sje,cef->sjcf", right, p["out"])
                )
            else:
                new = jnp.einsum(
                    "ijce,cef->ijf", jnp.einsum("sic,sje->ijce", left, right), p["out"]
                )
            pair += new / sequences
        return cross_entropy(jnp.tanh(pair) @ params["head"], bins).mean()

    sizes = {
        "mix": (width, width),
        "left": (width, inner),
        "right": (width, inner),
        "out": (inner, inner, width),
    }
    blocks = [
        {k: normal(10 * i + j, *s, scale=0.1) for j, (k, s) in enumerate(sizes.items())}
        for i in range(2)
    ]
    batch = normal(50, sequences, residues, width), integers(51, 16, residues, residues)
    return training(loss, {"blocks": blocks, "head": normal(52, width, 16)}, batch)


def merged_lora(by_hand=False):
    """LoRA as `x @ (w + a @ b)`: a second copy of each weight, and its gradient.

    By hand: `x @ w + (x @ a) @ b`.
    """
    depth, width, rank, rows = 12, 1024, 8, 256

    def loss(adapters, batch):
        frozen, x, target = batch
        for weight, (a, b) in zip(frozen, adapters):
            x = x + jnp.tanh(x @ weight + x @ a @ b if by_hand else x @ (weight + a @ b))
        return ((x - target) ** 2).mean()

    adapters = [
        (normal(i, width, rank, scale=0.02), normal(20 + i, rank, width, scale=0.02))
        for i in range(depth)
    ]
    frozen = [normal(40 + i, width, width, scale=0.01) for i in range(depth)]
    return training(loss, adapters, (frozen, normal(60, rows, width), normal(61, rows, width)))


def typed_edges(by_hand=False):
    """Each edge looks up the matrix of its type, so the weights are copied for every edge.

    By hand: multiply the nodes by each type's matrix, and let an edge look up its row of that.
    """
    nodes, edges, types, width = 2048, 16384, 4, 32

    def loss(params, batch):
        h, labels, send, receive, kind = batch
        for matrices in params["layers"]:
            if by_hand:
                sent = jnp.einsum("ni,tio->tno", h, matrices)[kind, send]
            else:
                sent = jnp.einsum("ei,eio->eo", h[send], matrices[kind])
            h = jnp.tanh(h + jax.ops.segment_sum(sent, receive, nodes))
        return cross_entropy(h @ params["head"], labels).mean()

    layers = [normal(i, types, width, width, scale=0.05) for i in range(2)]
    graph = integers(6, nodes, edges), integers(7, nodes, edges), integers(8, types, edges)
    batch = normal(4, nodes, width), integers(5, 8, nodes), *graph
    return training(loss, {"layers": layers, "head": normal(3, width, 8)}, batch)


def messages(by_hand=False):
    """A graph network gathers a row for each edge, and sums them into the nodes.

    By hand: a tile of edges at a time, added into the nodes, and made again in the backward pass.
    """
    nodes, edges, width = 4096, 131072, 64

    def whole(h, send, receive, weight):
        return jax.ops.segment_sum(
            jax.nn.relu(h[send] - h[receive]) * weight[:, None], receive, nodes
        )

    def tiled(h, *graph):
        tile = redone(lambda total, t: (total + whole(h, *t), None))
        return lax.scan(tile, jnp.zeros_like(h), [in_tiles(a, 8192) for a in graph])[0]

    def loss(params, batch):
        h, labels, *graph = batch
        for layer in params["layers"]:
            h = jnp.tanh(h + (tiled if by_hand else whole)(h @ layer, *graph))
        return cross_entropy(h @ params["head"], labels).mean()

    params = {
        "layers": [normal(i, width, width, scale=0.1) for i in range(3)],
        "head": normal(3, width, 8),
    }
    graph = integers(6, nodes, edges), integers(7, nodes, edges), normal(8, edges, scale=0.1)
    return training(loss, params, (normal(4, nodes, width), integers(5, 8, nodes), *graph))


def shuffled_rollout(by_hand=False):
    """Each epoch of PPO shuffles the whole rollout into a copy, then scans its minibatches.

    By hand: shuffle the indices, and gather each minibatch inside the loop.
    """
    samples, features, rows = 16384, 1024, 512
    tx = optax.sgd(0.01)

    def loss(params, minibatch):
        seen, action, old, advantage = minibatch
        ratio = jnp.exp(-cross_entropy(jnp.tanh(seen @ params["in"]) @ params["out"], action) - old)
        return -jnp.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage).mean()

    def step(state, rollout):
        learn = lambda state, minibatch: (
            w.apply(tx, state, jax.grad(loss)(state[0], minibatch)),
            None,
        )
        take = lambda ids: jax.tree.map(lambda a: a[ids], rollout)

        def epoch(state, key):
            order = jax.random.permutation(key, samples)
            if by_hand:
                return lax.scan(
                    lambda state, ids: learn(state, take(ids)), state, in_tiles(order, rows)
                )
            return lax.scan(learn, state, jax.tree.map(lambda a: in_tiles(a, rows), take(order)))

        return lax.scan(epoch, state, jax.random.split(jax.random.key(0), 2))[0]

    params = {"in": normal(0, features, 64, scale=0.03), "out": normal(1, 64, 6, scale=0.03)}
    rollout = (
        normal(2, samples, features),
        integers(3, 6, samples),
        jnp.full(samples, -1.8),
        normal(4, samples),
    )
    return step, (params, tx.init(params)), rollout


def selective_scan(by_hand=False):
    """`associative_scan` over states of (batch, length, channels, size).

    By hand: a few channels at a time, redone in the backward pass.
    """
    batch, length, channels, size = 2, 1024, 64, 16
    combine = lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1])

    def layer(p, x):
        dt, b, c = jax.nn.softplus(x @ p["dt"] - 2), x @ p["b"], x @ p["c"]

        def some(dt, x, a):
            pushed = (dt * x)[..., None] * b[:, :, None]
            states = lax.associative_scan(combine, (jnp.exp(-dt[..., None] * jnp.exp(a)), pushed))[
                1
            ]
            return jnp.einsum("lbdn,lbn->lbd", states, c)

        if not by_hand:
            return some(dt, x, p["a"])
        tiles = [jnp.moveaxis(each.reshape(length, batch, -1, 2), 2, 0) for each in (dt, x)]
        out = lax.map(redone(lambda tile: some(*tile)), (*tiles, in_tiles(p["a"], 2)))
        return jnp.moveaxis(out, 0, 2).reshape(x.shape)

    def loss(params, data):
        x, target = data
        for p in params:
            x = x + jnp.tanh(layer(p, x))
        return ((x - target) ** 2).mean()

    sizes = {
        "dt": (channels, channels),
        "a": (channels, size),
        "b": (channels, size),
        "c": (channels, size),
    }
    params = [
        {k: normal(10 * i + j, *s, scale=0.1) for j, (k, s) in enumerate(sizes.items())}
        for i in range(2)
    ]
    return training(
        loss, params, (normal(50, length, batch, channels), normal(51, length, batch, channels))
    )


PATTERNS = {
    each.__name__: each
    for each in (
        gp_variance,
        outer_product_mean,
        merged_lora,
        typed_edges,
        messages,
        shuffled_rollout,
        selective_scan,
    )
}
