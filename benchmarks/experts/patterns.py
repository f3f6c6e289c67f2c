"""Common patterns that XLA handles badly.

Each builder returns `(step, state, batch)` with `step(state, batch) -> state`. Both versions take
and return the same state. Builders marked abstract return shapes only, unless `small` is set.
"""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from benchmarks import workloads as w

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def normal(seed, *shape, scale=1.0):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32) * scale)


def integers(seed, high, *shape):
    return jnp.asarray(np.random.default_rng(seed).integers(0, high, shape), jnp.int32)


def in_tiles(array, rows):
    return array.reshape(-1, rows, *array.shape[1:])


def causal_in_tiles(query, key, value, *, rows, skip_masked):
    """Causal attention on (batch, length, heads, size), `rows` queries of one head at a time."""
    batch, length, heads, size = query.shape

    @partial(jax.checkpoint, prevent_cse=False)
    def tile(first, q, k, v):
        seen = first + jnp.arange(rows)[:, None] >= jnp.arange(len(k))
        return jax.nn.softmax(jnp.where(seen, q @ k.T / size**0.5, -1e30)) @ v

    def all_keys(q, k, v):
        tiles = jnp.arange(0, length, rows), in_tiles(q, rows)
        return lax.map(lambda t: tile(*t, k, v), tiles).reshape(q.shape)

    def earlier_keys(q, k, v):
        ends = range(rows, length + 1, rows)
        return jnp.concatenate([tile(e - rows, q[e - rows : e], k[:e], v[:e]) for e in ends])

    head = earlier_keys if skip_masked else all_keys
    by_head = [a.swapaxes(1, 2).reshape(-1, length, size) for a in (query, key, value)]
    return lax.map(lambda a: head(*a), by_head).reshape(batch, heads, length, size).swapaxes(1, 2)


def attention(by_hand=False, skip_masked=False):
    """One long sequence, so the scores dominate and the batch has nothing to tile.

    By hand: tiles of queries, whose scores the backward pass recomputes. With `skip_masked`, a
    tile also leaves out the keys that come after it.
    """

    def attend(query, key, value):
        return causal_in_tiles(query, key, value, rows=256, skip_masked=skip_masked)

    class Block(w.Block):
        @nn.compact
        def __call__(self, x):
            x = x + nn.MultiHeadDotProductAttention(self.heads, attention_fn=attend)(
                nn.LayerNorm()(x)
            )
            return x + nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))

    return w.training(*w.language_model(256, 3, 1, 2048, block=Block if by_hand else w.Block))


def contrastive(by_hand=False, labels="arange"):
    """A softmax over the rows and one over the columns of all pairs' similarities.

    `labels` is how the user names the matching pairs: "arange", "eye" or "diag".
    By hand: tiles of rows, recomputed in the backward pass. Each gives its rows' logsumexp and its
    share of the columns', and the diagonal is computed without the matrix.
    """
    pairs = 4096
    one_way = {
        "arange": lambda logits: cross_entropy(logits, jnp.arange(pairs)).mean(),
        "eye": lambda logits: optax.softmax_cross_entropy(logits, jnp.eye(pairs)).mean(),
        "diag": lambda logits: -jnp.diag(jax.nn.log_softmax(logits)).mean(),
    }[labels]

    def whole(images, texts):
        logits = images @ texts.T
        return (one_way(logits) + one_way(logits.T)) / 2

    def tiled(images, texts):
        @partial(jax.checkpoint, prevent_cse=False)
        def tile(images):
            logits = images @ texts.T
            return jax.nn.logsumexp(logits, 1), jax.nn.logsumexp(logits, 0)

        rows, shares = lax.map(tile, in_tiles(images, 128))
        columns = jax.nn.logsumexp(shares, 0)
        return (rows.mean() + columns.mean()) / 2 - (images * texts).sum(1).mean()

    def loss(params, batch):
        unit = lambda x: x / jnp.linalg.norm(x, axis=1, keepdims=True)
        images, texts = (unit(x @ tower) for x, tower in zip(batch, params["towers"]))
        return (tiled if by_hand else whole)(jnp.exp(params["scale"]) * images, texts)

    towers = normal(0, 128, 64, scale=0.1), normal(1, 128, 64, scale=0.1)
    batch = normal(2, pairs, 128), normal(3, pairs, 128)
    return w.training(loss, {"towers": towers, "scale": jnp.float32(2.3)}, batch)


def scan_in_segments(body, carry, xs, steps):
    """`lax.scan` without outputs. It stores a carry for each segment and redoes one at a time."""
    segment = jax.checkpoint(lambda carry, xs: lax.scan(body, carry, xs), prevent_cse=False)
    return lax.scan(segment, carry, jax.tree.map(lambda a: in_tiles(a, steps), xs))


def long_scan(by_hand=False, length=4096, rows=32):
    """A long gated recurrence, whose stacked residuals are nearly all of the memory.

    Tiles of the batch also save memory, but by no more than a factor of `rows`.
    By hand: as many segments as each has steps, so memory grows with the square root of the length.
    """
    scan = partial(scan_in_segments, steps=round(length**0.5)) if by_hand else lax.scan

    def loss(p, batch):
        def cell(h, x):
            gate, new = jnp.split(h @ p["recur"] + x @ p["read"], 2, axis=1)
            return h + jax.nn.sigmoid(gate - 3) * (jnp.tanh(new) - h), None

        signal, target = batch
        return ((scan(cell, jnp.zeros((rows, 64)), signal)[0] @ p["head"] - target) ** 2).mean()

    params = {
        "recur": normal(0, 64, 128, scale=0.1),
        "read": normal(1, 2, 128),
        "head": normal(2, 64),
    }
    return w.training(loss, params, (normal(3, length, rows, 2), normal(4, rows)))


def embedding(by_hand=False):
    """Plain SGD on a large table of which a batch reads a few rows. The gradient is a second table.

    By hand: differentiate with respect to the rows that were read, and add to them in place.
    """
    rate = 0.1

    def loss_of_rows(rows, head, labels):
        return cross_entropy(jnp.tanh(rows.mean(1)) @ head, labels).mean()

    def loss(params, batch):
        ids, labels = batch
        return loss_of_rows(params["table"][ids], params["head"], labels)

    def sparse(state, batch):
        (params, opt_state), (ids, labels) = state, batch
        table, head = params["table"], params["head"]
        d_rows, d_head = jax.grad(loss_of_rows, (0, 1))(table[ids], head, labels)
        return {"table": table.at[ids].add(-rate * d_rows), "head": head - rate * d_head}, opt_state

    params = {"table": normal(0, 200_000, 128, scale=0.1), "head": normal(1, 128, 16)}
    batch = integers(2, 200_000, 128, 16), integers(3, 16, 128)
    dense, state, batch = w.training(loss, params, batch, tx=optax.sgd(rate))
    return sparse if by_hand else dense, state, batch


def muon(by_hand=False):
    """Muon's update of 24 matrices in two shapes; the batch is the gradients. Each has its own loop.

    By hand: stack the leaves of one shape, and `vmap` the optimizer over the stack. That trades
    memory for launches, since the stacks are copies.
    """
    tx = optax.contrib.muon(1e-2)
    params = [normal(i, 256, 256 if i % 3 else 512, scale=0.05) for i in range(24)]
    grads = [normal(100 + i, *p.shape) for i, p in enumerate(params)]
    is_list = lambda x: isinstance(x, list)

    def update_together(group, state, grads):
        """The new state of each leaf in `group`. The lists in a state have an entry for each leaf."""
        stack = lambda each: [jax.tree.map(lambda *a: jnp.stack(a), *(each[i] for i in group))]
        args = jax.tree.map(
            lambda x: stack(x) if is_list(x) else x, (state, grads), is_leaf=is_list
        )
        axes = jax.tree.map(lambda a: 0 if a.ndim == 3 else None, args)
        new = jax.vmap(partial(w.apply, tx), axes, axes[0])(*args)
        pick = lambda row: jax.tree.map(lambda a: a[row] if a.ndim == 3 else a, new)
        return {i: pick(row) for row, i in enumerate(group)}

    def stacked(state, grads):
        states = {}
        for shape in sorted({g.shape for g in grads}):
            states |= update_together(
                [i for i, g in enumerate(grads) if g.shape == shape], state, grads
            )
        join = lambda *each: [x for part in each for x in part] if is_list(each[0]) else each[0]
        return jax.tree.map(join, *(states[i] for i in sorted(states)), is_leaf=is_list)

    return stacked if by_hand else partial(w.apply, tx), (params, tx.init(params)), grads


def stacked_layers(small):
    """Weights for `w.residual_mlp` and an input: 512 MiB as shapes, or 8 MiB as arrays."""
    depth, width = (4, 256) if small else (16, 1024)
    make = normal if small else lambda _, *shape, **__: jax.ShapeDtypeStruct(shape, jnp.float32)
    up, down = (depth, width, 4 * width), (depth, 4 * width, width)
    return {"up": make(0, *up, scale=0.03), "down": make(1, *down, scale=0.03)}, make(2, 256, width)


def stacked_cast(by_hand=False, small=False):
    """Abstract. Stacked float32 layers, cast to bfloat16 as a whole before the scan, with AdamW.

    By hand: each trip casts its own layer, and the backward loop updates that layer in place.
    """
    tx = optax.adamw(1e-3)
    half = partial(jax.tree.map, lambda a: a.astype(jnp.bfloat16))
    head = lambda out: (out.astype(jnp.float32) ** 2).mean()

    def loss(params, x):
        return head(lax.scan(lambda x, p: (w.residual_mlp(x, p), None), half(x), half(params))[0])

    def in_the_loop(state, x):
        params, (adam, *rest) = state
        layer = lambda x, p: w.residual_mlp(x, half(p))
        out, inputs = lax.scan(
            lambda x, p: (layer(x, lax.optimization_barrier(p)), x), half(x), params
        )

        def backward(carry, i):
            cotangent, stacks = carry
            p, mu, nu = lax.optimization_barrier(jax.tree.map(lambda a: a[i], stacks))
            cotangent, grads = jax.vjp(layer, inputs[i], p)[1](cotangent)
            p, (new, *_) = w.apply(tx, (p, (adam._replace(mu=mu, nu=nu), *rest)), grads)
            rows = lax.optimization_barrier((p, new.mu, new.nu))
            return (cotangent, jax.tree.map(lambda a, row: a.at[i].set(row), stacks, rows)), None

        start = jax.grad(head)(out), (params, adam.mu, adam.nu)
        (_, (params, mu, nu)), _ = lax.scan(backward, start, jnp.arange(len(inputs)), reverse=True)
        return params, (adam._replace(count=adam.count + 1, mu=mu, nu=nu), *rest)

    step, state, x = w.training(loss, *stacked_layers(small), tx=tx)
    return in_the_loop if by_hand else step, state, x


def stacked_copy(by_hand=False, small=False):
    """Abstract. Plain SGD on layers under `nnx.scan` and `nnx.remat`, which hand the weights back.

    The forward loop stacks them again as its outputs, and the update reads that copy.
    By hand: the update reads the weights that came in, a layer at a time in the backward loop.
    """
    from flax import nnx  # It fails to import on some releases of JAX.

    rate = 0.1
    head = lambda out: (out**2).mean()

    class Layers(nnx.Module):
        def __init__(self, params):
            self.up, self.down = nnx.Param(params["up"]), nnx.Param(params["down"])

    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    @nnx.remat
    def forward(x, layer):
        return w.residual_mlp(x, {"up": layer.up[...], "down": layer.down[...]})

    def with_nnx(params, x):
        model = Layers(params)
        grads = nnx.grad(lambda model: head(forward(x, model)))(model)
        nnx.Optimizer(model, optax.sgd(rate), wrt=nnx.Param).update(model, grads)
        return {"up": model.up[...], "down": model.down[...]}

    def in_the_loop(params, x):
        out, inputs = lax.scan(lambda x, p: (w.residual_mlp(x, p), x), x, params)

        def backward(carry, i):
            cotangent, params = carry
            layer = jax.tree.map(lambda a: a[i], params)
            cotangent, grads = jax.vjp(w.residual_mlp, inputs[i], layer)[1](cotangent)
            cotangent, grads = lax.optimization_barrier((cotangent, grads))
            return (
                cotangent,
                jax.tree.map(lambda a, g: a.at[i].set(a[i] - rate * g), params, grads),
            ), None

        return lax.scan(
            backward, (jax.grad(head)(out), params), jnp.arange(len(inputs)), reverse=True
        )[0][1]

    return in_the_loop if by_hand else with_nnx, *stacked_layers(small)


def loss_without_gather(hidden, table, labels, weights):
    logits = (hidden @ table.astype(hidden.dtype).T).astype(jnp.float32)
    picked = jnp.where(jnp.arange(len(table)) == labels[..., None], logits, 0).sum(-1)
    return ((jax.nn.logsumexp(logits, -1) - picked) * weights).sum()


def label_gather(by_hand=False, small=False, depth=1):
    """Abstract. The gradient of picking each label's logit is a scatter into float32 logits.

    By hand: pick with a mask, whose gradient fuses with the softmax's and with the cast after it.
    That is for a GPU. On a CPU the mask costs more memory than the gather.
    """
    head = loss_without_gather if by_hand else w.token_loss
    return w.gpt(depth=depth, shape=(4, 128), head=head) if small else w.gpt2(depth, head=head)


PATTERNS = {
    "attention": attention,
    "attention_skip_masked": partial(attention, skip_masked=True),
    "contrastive": contrastive,
    "contrastive_eye": partial(contrastive, labels="eye"),
    "contrastive_diag": partial(contrastive, labels="diag"),
    "long_scan": long_scan,
    "long_scan_few_rows": partial(long_scan, length=16384, rows=4),
    "embedding": embedding,
    "muon": muon,
    "stacked_cast": stacked_cast,
    "stacked_copy": stacked_copy,
    "label_gather": label_gather,
}


def ragged_experts(rows=32768, width=256, hidden=4096, abstract=True):
    """Abstract by default. Two `ragged_dot`s around a GELU, on rows that are sorted by expert."""

    def loss(params, batch):
        x, sizes = batch
        inner = jax.nn.gelu(lax.ragged_dot(x, params["up"], sizes))
        return ((lax.ragged_dot(inner, params["down"], sizes) - x) ** 2).mean()

    def make():
        sizes = {"up": (8, width, hidden), "down": (8, hidden, width)}
        params = {
            name: jax.random.normal(jax.random.key(0), s) / s[1] ** 0.5 for name, s in sizes.items()
        }
        return params, (jax.random.normal(jax.random.key(1), (rows, width)), jnp.full(8, rows // 8))

    return w.training(loss, *(jax.eval_shape(make) if abstract else make()), tx=optax.sgd(0.1))
