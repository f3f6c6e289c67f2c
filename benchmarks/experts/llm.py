"""Training steps of a Llama-style model at full size, written as users write them.

Each builder returns `(step, state, batch)` as sharded shapes, with `step(state, batch) -> state`.
XLA partitions them: no step names a collective. The builders' keywords are those of `build`.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4, weight_decay=0.1))


@dataclass(frozen=True)
class Size:
    width: int
    depth: int
    heads: int
    kv_heads: int
    hidden: int
    vocab: int = 128256
    dtype: type = jnp.bfloat16


SMALL = Size(2048, 16, 16, 4, 5632)  # 1.25B parameters
LARGE = Size(4096, 32, 32, 8, 14336)  # 8.03B
TINY = Size(64, 2, 8, 4, 96, vocab=256, dtype=jnp.float32)


def rms_norm(x, scale):
    y = x.astype(jnp.float32)
    return (y * lax.rsqrt((y * y).mean(-1, keepdims=True) + 1e-5) * scale).astype(x.dtype)


def rope(x):
    _, length, _, dim = x.shape
    angles = jnp.arange(length)[:, None, None] * 500000.0 ** (-jnp.arange(0, dim, 2) / dim)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def causal_attention(q, positions, k, v):
    """The queries at `positions` against the keys from 0 on. Groups of heads share their keys."""
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[-1])
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, k).astype(jnp.float32) * q.shape[-1] ** -0.5
    scores = jnp.where(positions[:, None] >= jnp.arange(k.shape[1]), scores, -1e30)
    return jnp.einsum("bhgqk,bkhd->bqhgd", jax.nn.softmax(scores).astype(v.dtype), v).reshape(
        q.shape
    )


def split(x, count):
    """(batch, length, ...) to (count, batch, length / count, ...)."""
    return x.reshape(x.shape[0], count, -1, *x.shape[2:]).swapaxes(0, 1)


def join(tiles):
    return lax.collapse(tiles.swapaxes(0, 1), 1, 3)


def tiled_attention(q, positions, k, v, count):
    """`causal_attention` for `count` tiles of the queries in turn. No scores are stored."""
    tile = jax.checkpoint(lambda rows: causal_attention(*rows, k, v))
    return join(lax.map(tile, (split(q, count), positions.reshape(count, -1))))


def label_log_probs(logits, labels):
    return -optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)


@dataclass(frozen=True)
class Llama:
    """`data`, `fsdp` and `tensor` name the mesh axes that split the batch, the weights and the heads."""

    size: Size
    mesh: Mesh
    data: str | None = "data"
    fsdp: str | None = None
    tensor: str | None = None
    remat: bool = True
    query_tiles: int = 1
    experts: int = 0

    def placed(self, shape, dtype, *spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, P(*spec)))

    def constrain(self, x, *spec):
        return (
            lax.with_sharding_constraint(x, NamedSharding(self.mesh, P(*spec))) if any(spec) else x
        )

    def params(self):
        s, fsdp, tensor = self.size, self.fsdp, self.tensor
        kv, experts = s.width // s.heads * s.kv_heads, (self.experts,) * bool(self.experts)

        def weight(shape, *spec):
            return self.placed(shape, jnp.float32, *[None] * (len(shape) - len(spec)), *spec)

        widen = lambda n, *each: weight((s.depth, *each, s.width, n), fsdp, tensor)
        narrow = lambda n, *each: weight((s.depth, *each, n, s.width), tensor, fsdp)
        layers = {
            "attention_norm": weight((s.depth, s.width)), "mlp_norm": weight((s.depth, s.width)),
            "q": widen(s.width), "k": widen(kv), "v": widen(kv), "out": narrow(s.width),
            "gate": widen(s.hidden, *experts), "up": widen(s.hidden, *experts),
            "down": narrow(s.hidden, *experts),
        }  # fmt: skip
        if self.experts:
            layers["router"] = weight((s.depth, s.width, self.experts))
        return {
            "embedding": weight((s.vocab, s.width), tensor, fsdp),
            "layers": layers,
            "norm": weight((s.width,)),
            "head": weight((s.width, s.vocab), fsdp, tensor),
        }

    def attend(self, q, k, v):
        positions = jnp.arange(q.shape[1])
        if self.query_tiles > 1:
            return tiled_attention(q, positions, k, v, self.query_tiles)
        return causal_attention(q, positions, k, v)

    def attention(self, x, w):
        def heads(name):
            y = (x @ w[name].astype(x.dtype)).reshape(
                *x.shape[:2], -1, self.size.width // self.size.heads
            )
            return self.constrain(y, self.data, None, self.tensor)

        mixed = self.attend(rope(heads("q")), rope(heads("k")), heads("v"))
        return mixed.reshape(x.shape) @ w["out"].astype(x.dtype)

    def mlp(self, x, w):
        gate, up, down = (w[name].astype(x.dtype) for name in ("gate", "up", "down"))
        if not self.experts:
            return (
                self.constrain(jax.nn.silu(x @ gate) * (x @ up), self.data, None, self.tensor)
                @ down
            )
        # Dense dispatch: every expert sees every token, and all but two get no weight.
        best, chosen = lax.top_k(x.astype(jnp.float32) @ w["router"], 2)
        shares = (jax.nn.softmax(best)[..., None] * jax.nn.one_hot(chosen, self.experts)).sum(-2)
        each = partial(jnp.einsum, "bsd,edf->bsef", x)
        inner = self.constrain(
            jax.nn.silu(each(gate)) * each(up), self.data, None, None, self.tensor
        )
        return jnp.einsum("bsef,efd->bsd", inner * shares[..., None].astype(x.dtype), down)

    def layer(self, x, w):
        x = self.constrain(x + self.attention(rms_norm(x, w["attention_norm"]), w), self.data)
        return self.constrain(x + self.mlp(rms_norm(x, w["mlp_norm"]), w), self.data)

    def layers(self, x, stacked):
        layer = jax.checkpoint(self.layer) if self.remat else self.layer
        return lax.scan(lambda x, w: (layer(x, w), None), x, stacked)[0]

    def hidden(self, params, tokens):
        x = self.constrain(params["embedding"].astype(self.size.dtype)[tokens], self.data)
        return rms_norm(self.layers(x, params["layers"]), params["norm"])

    def log_probs(self, hidden, head, labels):
        logits = self.constrain(hidden @ head.astype(hidden.dtype), self.data, None, self.tensor)
        return label_log_probs(logits, labels)

    def cross_entropy(self, hidden, head, labels, weights):
        return -(self.log_probs(hidden, head, labels) * weights).sum()

    def loss(self, params, batch, total):
        hidden = self.hidden(params, batch["tokens"])
        return self.cross_entropy(hidden, params["head"], batch["labels"], batch["weights"] / total)

    def gradients(self, params, batch):
        return jax.value_and_grad(self.loss)(params, batch, batch["weights"].sum())

    def accumulated(self, params, batches, total):
        def add(sums, batch):
            return jax.tree.map(
                jnp.add, sums, jax.value_and_grad(self.loss)(params, batch, total)
            ), None

        return lax.scan(add, (jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)), batches)[0]

    def preference_loss(self, params, reference, batch):
        """DPO. Each chosen sequence is followed by its rejected one."""

        def scores(params):
            hidden = self.hidden(params, batch["tokens"])
            return (self.log_probs(hidden, params["head"], batch["labels"]) * batch["weights"]).sum(
                1
            )

        chosen, rejected = (scores(params) - scores(reference)).reshape(-1, 2).T
        return -jax.nn.log_sigmoid(0.1 * (chosen - rejected)).mean()


def next_token(model, state, batch):
    return model.gradients(state["params"], batch)


def accumulation(model, state, batches):
    return model.accumulated(state["params"], batches, batches["weights"].sum())


def preference(model, state, batch):
    return jax.value_and_grad(model.preference_loss)(state["params"], state["reference"], batch)


def build(objective, size, grid, shape, *, devices, model=Llama, tiny=False, **options):
    """A step over a `grid` of (data,) or (data, model) devices, for tokens of the global `shape`.

    `model` may be a subclass of `Llama`. With `tiny` the
    model and the sequences are small enough to run anywhere, and compute in float32.
    """
    count = int(np.prod(grid))
    devices = np.array(devices[:count])
    if tiny:
        size, shape = TINY, (*shape[:-1], 128)
    model = model(size, Mesh(devices.reshape(grid), ("data", "model")[: len(grid)]), **options)

    params, scalar = model.params(), model.placed((), jnp.float32)
    optimizer = optax.tree.map_params(
        OPTIMIZER, lambda _, p: p, jax.eval_shape(OPTIMIZER.init, params), params,
        transform_non_params=lambda a: model.placed(a.shape, a.dtype),
    )  # fmt: skip
    state = {"params": params, "optimizer": optimizer, "loss": scalar, "norm": scalar}
    if objective is preference:
        state["reference"] = jax.tree.map(lambda p: p.update(dtype=size.dtype), params)
    rows = lambda dtype: model.placed(shape, dtype, *[None] * (len(shape) - 2), "data")
    batch = {"tokens": rows(jnp.int32), "labels": rows(jnp.int32), "weights": rows(jnp.float32)}
    shardings = jax.tree.map(lambda a: a.sharding, state)

    def step(state, batch):
        loss, grads = objective(model, state, batch)
        updates, optimizer = OPTIMIZER.update(grads, state["optimizer"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        new = {
            "params": params,
            "optimizer": optimizer,
            "loss": loss,
            "norm": optax.tree.norm(grads),
        }
        return lax.with_sharding_constraint(state | new, shardings)

    return step, state, batch


def long_attention(**how):
    """One device and one sequence of 16k. Each layer is under `checkpoint`, but its scores are whole."""
    return build(next_token, SMALL, (1,), (1, 16384), **how)


def tensor_parallel(**how):
    """A 2 x 4 mesh: the batch and the weights over "data"; heads, MLP and vocabulary over "model"."""
    return build(next_token, SMALL, (2, 4), (16, 2048), fsdp="data", tensor="model", **how)


def long_fsdp(**how):
    """8B, one sequence of 32k a device. The user has seen to the layers and to the attention."""
    return build(next_token, LARGE, (8,), (8, 32768), fsdp="data", query_tiles=128, **how)


def sharded_accumulation(**how):
    """8 microbatches under `scan`, with the weights and the optimizer sharded."""
    return build(accumulation, SMALL, (8,), (8, 32, 2048), fsdp="data", **how)


def replicated_accumulation(**how):
    """The same with replicated weights, whose gradients XLA reduces for every microbatch."""
    return build(accumulation, SMALL, (8,), (8, 32, 2048), **how)


def dpo(**how):
    """One device, four pairs, and a frozen reference model. The loss is no sum over tokens."""
    return build(preference, SMALL, (1,), (8, 2048), **how)


def naive_fsdp(**how):
    """8B, one sequence of 8k a device, with nothing recomputed and nothing tiled."""
    return build(next_token, LARGE, (8,), (8, 8192), fsdp="data", remat=False, **how)


def moe(**how):
    """5.1B, with the best two of eight experts for each token."""
    return build(next_token, SMALL, (8,), (64, 2048), fsdp="data", experts=8, **how)
