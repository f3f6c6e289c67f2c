"""The steps of `llm` as an expert writes them."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name

from benchmarks.experts import llm
from benchmarks.experts.llm import join, split


def varying(tree, axis):
    """Inside `shard_map`: each device's own copy, whose gradient is then not summed over `axis`."""
    return jax.tree.map(lambda a: lax.pcast(a, axis, to="varying"), tree) if axis else tree


@dataclass(frozen=True)
class Expert(llm.Llama):
    """The same function as `Llama`. All tiles cut the sequence, which no device shares with another."""

    head_tiles: int = 8
    mlp_tiles: int = 1
    causal_bands: int = 1
    offload: bool = False
    reduce_once: bool = False

    def attend(self, q, k, v):
        """A band of queries meets only the keys up to its own end."""
        if self.causal_bands == 1:
            return super().attend(q, k, v)
        rows, count = q.shape[1] // self.causal_bands, self.query_tiles // self.causal_bands
        bands = [
            llm.tiled_attention(
                q[:, end - rows : end], jnp.arange(end - rows, end), k[:, :end], v[:, :end], count
            )
            for end in range(rows, q.shape[1] + 1, rows)
        ]
        return jnp.concatenate(bands, 1)

    def mlp(self, x, w):
        if self.mlp_tiles == 1:
            return super().mlp(x, w)

        def local(x, w):
            tile = jax.checkpoint(lambda x: llm.Llama.mlp(replace(self, data=None), x, w))
            return join(lax.map(tile, split(x, self.mlp_tiles)))

        w = {name: w[name].astype(x.dtype) for name in ("gate", "up", "down")} | {
            "router": w.get("router")
        }
        return self.per_shard(
            lambda x, w: local(x, varying(w, self.data)), (P(self.data), P()), P(self.data)
        )(x, w)

    def layers(self, x, stacked):
        if not self.offload:
            return super().layers(x, stacked)
        policy = jax.checkpoint_policies.save_and_offload_only_these_names(
            names_which_can_be_saved=[], names_which_can_be_offloaded=["input"],
            offload_src="device", offload_dst="pinned_host",
        )  # fmt: skip
        layer = jax.checkpoint(
            lambda x, w: self.layer(checkpoint_name(x, "input"), w), policy=policy
        )
        return lax.scan(lambda x, w: (layer(x, w), None), x, stacked)[0]

    def per_shard(self, f, in_specs, out_specs):
        """`f` on each device's rows, so that weights are gathered before its loops and summed after them."""
        if not self.data:
            return f
        return jax.shard_map(
            f, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, axis_names={self.data}
        )

    def tile_log_probs(self, hidden, head, labels):
        """The label is picked by a mask, which needs no gather from a sharded vocabulary."""
        logits = (hidden @ head).astype(jnp.float32)
        picked = jnp.where(labels[..., None] == jnp.arange(head.shape[1]), logits, 0).sum(-1)
        return picked - jax.nn.logsumexp(logits, -1)

    def head_gradients(self, hidden, head, labels, weights):
        """The weighted sum of log-probabilities with its gradients, a tile at a time."""

        def local(head, *rows):
            head = varying(head, self.data)

            def add(d_head, tile):
                hidden, labels, weights = tile
                weighted = lambda *args: (self.tile_log_probs(*args, labels) * weights).sum()
                value, (d_hidden, part) = jax.value_and_grad(weighted, (0, 1))(hidden, head)
                return d_head + part, (value, d_hidden)

            tiles = [split(a, self.head_tiles) for a in rows]
            d_head, (values, d_hidden) = lax.scan(add, jnp.zeros_like(head, jnp.float32), tiles)
            return values, join(d_hidden), d_head.astype(head.dtype)[None]

        rows = P(self.data)
        sharded = self.per_shard(local, (P(), rows, rows, rows), rows)
        values, d_hidden, d_heads = sharded(head, hidden, labels, weights)
        d_head = lax.reduce(
            d_heads, np.zeros((), head.dtype), lax.add, (0,)
        )  # `sum` would send float32.
        return values.sum(), (d_hidden, self.constrain(d_head, self.fsdp, self.tensor))

    def cross_entropy(self, hidden, head, labels, weights):
        """The gradients are made along with the loss, so no logits are computed twice."""
        total = jax.custom_vjp(lambda *args: self.head_gradients(*args)[0])
        total.defvjp(
            self.head_gradients,
            lambda grads, ct: (*(ct.astype(g.dtype) * g for g in grads), None, None),
        )
        return total(hidden, head.astype(hidden.dtype), labels, -weights)

    def log_probs(self, hidden, head, labels):
        """For any loss: a token's weight is not known yet, so the backward pass makes its logits again."""

        def forward(hidden, head, labels):
            tile = lambda rows: self.tile_log_probs(rows[0], head, rows[1])
            return join(
                lax.map(tile, (split(hidden, self.head_tiles), split(labels, self.head_tiles)))
            )

        tiled = jax.custom_vjp(forward)
        tiled.defvjp(
            lambda *args: (forward(*args), args),
            lambda args, ct: (*self.head_gradients(*args, ct)[1], None),
        )
        return tiled(hidden, head.astype(hidden.dtype), labels)

    def accumulated(self, params, batches, total):
        """With replicated weights each device adds up its own gradients, and they are reduced once."""
        if not self.reduce_once:
            return super().accumulated(params, batches, total)

        def local(params, batches, total):
            loss, grads = llm.Llama.accumulated(replace(self, data=None), params, batches, total)
            # Those of matrices travel in the type that they were computed in, as they do under jit.
            reduce = lambda g: lax.psum(g.astype(self.size.dtype), self.data).astype(g.dtype)
            return lax.psum(loss, self.data), jax.tree.map(reduce, grads)

        specs = P(), P(None, self.data), P()
        return jax.shard_map(local, mesh=self.mesh, in_specs=specs, out_specs=P(), check_vma=False)(
            params, batches, total
        )


def expert(**choices):
    """A `model` for the builders, with `choices` over the user's own."""
    return lambda size, mesh, **options: Expert(size, mesh, **options | choices)


# For each workload, its versions by hand. The last one is the target.
BY_HAND = {
    "long_attention": {"tiled": expert(query_tiles=32, causal_bands=4, head_tiles=16)},
    "tensor_parallel": {"tiled": expert(query_tiles=4)},
    "long_fsdp": {
        "tiled head": expert(head_tiles=32),
        "offloaded": expert(head_tiles=32, mlp_tiles=8, offload=True),
    },
    "sharded_accumulation": {"tiled": expert(query_tiles=4)},
    "replicated_accumulation": {"reduced once": expert(query_tiles=4, reduce_once=True)},
    "dpo": {"tiled": expert(query_tiles=8, head_tiles=16)},
    "naive_fsdp": {"tiled": expert(remat=True, query_tiles=16)},
    "moe": {"tiled": expert(query_tiles=8, head_tiles=16, mlp_tiles=8)},
}
