"""Attention a block of scores at a time, with a streamed softmax. Hidden blocks are left out.

s = where mask (q @ k.T) -inf        out, top, total = for each block (i, j) that a query sees:
out = softmax s @ v            ->        s = where mask[i, j] (q[i] @ k[j].T) -inf
                                         out[i] = out[i] * exp (top[i] - max s) + exp (s - max s) @ v[j]

A query that sees no key gets all blocks, and so whatever `jit` makes of it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr

from jaxfuse.analysis.attention import Attention
from jaxfuse.analysis.attention.scores import NotAttention
from jaxfuse.analysis.attention.visibility import Band, masking_of
from jaxfuse.analysis.numbers import at_least_float32, wider
from jaxfuse.context import Context, target_of
from jaxfuse.transforms.actions import Action
from jaxfuse.transforms.attention import Implementation, replace_attention
from jaxfuse.transforms.skip_masked.logits import Block, Logits
from jaxfuse.transforms.tile_loop import bounded_loop

# By default an axis has at least so many blocks, each so long. No axis has more than that many.
_FEWEST_BLOCKS, _SHORTEST, _MOST_BLOCKS = 4, 128, 256


@dataclasses.dataclass(frozen=True)
class SkipBlocks(Action):
    """A block of scores, for all sequences and heads of a device, takes about `tile_bytes`."""

    forced: bool
    tile_bytes: float

    name, hint, aim = "skipping hidden blocks", 'SkipMasked("always") skips them anyway', "skipping"

    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        implement = functools.partial(self._implement, target_of(context).compiler.steers_from_host)
        return replace_attention(jaxpr, context, implement, self._matters)

    def _matters(self, shape: Sequence[int]) -> bool:
        least = 2 if self.forced else _FEWEST_BLOCKS * _SHORTEST
        return sum(n >= least for n in shape) > 1

    def _implement(
        self, needs_band: bool, attention: Attention, shards: int
    ) -> Implementation | None:
        masking = masking_of(attention)
        if not masking.masks or not self._matters(attention.lengths):
            return None
        if needs_band and not self.forced and masking.seen.band == Band():
            raise NotAttention(
                "its mask may hide no block, which would then cost time", attention.eqn
            )
        heads = math.prod(attention.shape) / math.prod(attention.lengths) / shards
        side = max(math.sqrt(self.tile_bytes / 4 / heads), _SHORTEST)
        counts = [
            _count(length, side, 2 if self.forced else _FEWEST_BLOCKS)
            for length in attention.lengths
        ]
        if not all(counts):
            raise NotAttention("its length doesn't divide into blocks", attention.eqn)
        logits, sizes = (
            Logits(attention, masking),
            [n // c for n, c in zip(attention.lengths, counts)],
        )
        pairs, when = None, "at run time"
        if not masking.seen.factors and not masking.biases:
            pairs = _pairs_in(masking.seen.band, attention.lengths, sizes)
            when = f"and {len(pairs)} of the {math.prod(counts)} are left"
            if len(pairs) == math.prod(counts) and not self.forced:
                return None
        views = [*attention.inputs.values(), *filter(None, [attention.results.get("out")])]
        dtype = functools.reduce(wider, (view.atom.aval.dtype for view in views))
        types = dtype, at_least_float32(wider(dtype, attention.widest))
        precisions = attention.eqn.params["precision"], attention.weighing.params["precision"]
        streamed = _Streamed(logits, sizes[0], sizes[1], pairs, *types, *precisions)
        message = f"attention runs in blocks of {sizes[0]} x {sizes[1]}. "
        message += f"Those that its mask hides are skipped, {when}"
        return Implementation(streamed.function(), logits.sources, message)


def _count(length: int, side: float, fewest: int) -> int:
    wanted = min(max(length / side, fewest), _MOST_BLOCKS)
    near = (n for n in range(max(2, int(wanted / 2)), int(4 * wanted) + 1) if length % n == 0)
    return min(near, key=lambda n: abs(math.log(n / wanted)), default=0)


def _pairs_in(band: Band, lengths: Sequence[int], sizes: Sequence[int]) -> np.ndarray:
    rows = np.arange(lengths[0])
    first, last = np.maximum(rows - band.most, 0), np.minimum(rows - band.least, lengths[1] - 1)
    return np.argwhere(_wanted(np, first, last, first <= last, lengths[1], sizes)).astype(np.int32)


def _wanted(xp: Any, first: Any, last: Any, sees: Any, keys: int, sizes: Sequence[int]) -> Any:
    """A bool for each block, from each query's first and last key."""
    first = xp.where(sees, first, 0).reshape(-1, sizes[0]).min(1, keepdims=True)
    last = xp.where(sees, last, keys - 1).reshape(-1, sizes[0]).max(1, keepdims=True)
    starts = xp.arange(0, keys, sizes[1], dtype=np.int32)[None]
    return (starts <= last) & (starts + sizes[1] > first)


@dataclasses.dataclass(frozen=True)
class _Streamed:
    """The loops over the blocks, forward and backward.

    Attributes:
        pairs: The blocks, if they are known at compile time.
        dtype: That of all factors, which holds each of them and the output.
        wide: That of the softmax.
        scoring: The precision of the products with queries or keys.
        weighing: That of the others.
    """

    logits: Logits
    rows: int
    keys: int
    pairs: np.ndarray | None
    dtype: Any
    wide: Any
    scoring: Any
    weighing: Any

    def function(self) -> Callable[..., Any]:
        attend = jax.custom_vjp(lambda *args: self._forward(*args)[0])
        attend.defvjp(self._forward, self._backward)
        return lambda *args: attend(*(x.astype(self.dtype) for x in args[:3]), *args[3:])

    def _product(self, subscripts: str, left: Any, right: Any, precision: Any) -> Any:
        wide = at_least_float32(right.dtype)
        options = {"precision": precision, "preferred_element_type": wide}
        return jnp.einsum(subscripts, left.astype(right.dtype), right, **options)

    def _forward(self, q: Any, k: Any, v: Any, *sources: Any) -> tuple[Any, Any]:
        wide, blocks = self.wide, self._blocks(q.shape[-2], k.shape[-2], sources)

        def add(state: Any, block: Block) -> Any:
            out, top, total = map(block.of_rows, state)
            scores = self._product(
                "...td,...sd->...ts", block.of_rows(q), block.of_keys(k), self.scoring
            )
            logits = self.logits.of(scores, block, sources).astype(wide)
            highest = jnp.maximum(top, logits.max(-1, keepdims=True))
            shift = jnp.where(highest == -jnp.inf, 0, highest)
            weights, fading = jnp.exp(logits - shift), jnp.exp(top - shift)
            own = self._product("...ts,...sd->...td", weights, block.of_keys(v), self.weighing)
            out = out * fading + own
            total = total * fading + weights.sum(-1, keepdims=True)
            return [*map(block.with_rows, state, (out, highest, total))]

        column = jnp.zeros((*q.shape[:-1], 1), wide)
        start = [jnp.zeros((*q.shape[:-1], v.shape[-1]), wide), column - jnp.inf, column]
        out, top, total = self._over(blocks, add, start)
        out /= total
        return out.astype(v.dtype), (q, k, v, sources, blocks, out, top, total)

    def _backward(self, residuals: Any, cotangent: Any) -> tuple[Any, ...]:
        q, k, v, sources, blocks, out, top, total = residuals
        centre = (cotangent * out).sum(-1, keepdims=True)
        # The heads of a group share their keys and values.
        shared = lambda x, like: x.sum(
            [a for a in range(x.ndim) if x.shape[a] != like.shape[a]], keepdims=True
        )

        def add(state: Any, block: Block) -> Any:
            own_q, own_out = block.of_rows(q), block.of_rows(cotangent)
            own_k, own_v = block.of_keys(k), block.of_keys(v)
            logits_of = lambda scores: self.logits.of(scores, block, sources).astype(out.dtype)
            logits, pull_back = jax.vjp(
                logits_of, self._product("...td,...sd->...ts", own_q, own_k, self.scoring)
            )
            weights = jnp.exp(logits - block.of_rows(top)) * (1 / block.of_rows(total))
            slopes = self._product("...td,...sd->...ts", own_out, own_v, self.weighing)
            [scores] = pull_back(weights * (slopes - block.of_rows(centre)))
            dq = self._product("...ts,...sd->...td", scores, own_k, self.scoring)
            dk = shared(self._transposed(scores, own_q, self.scoring), own_k)
            dv = shared(self._transposed(weights, own_out, self.weighing), own_v)
            for_keys = (
                block.with_keys(x, block.of_keys(x) + own) for x, own in zip(state[1:], (dk, dv))
            )
            return [block.with_rows(state[0], block.of_rows(state[0]) + dq), *for_keys]

        start = [jnp.zeros(each.shape, at_least_float32(each.dtype)) for each in (q, k, v)]
        gradients = zip(self._over(blocks, add, start), (q, k, v))
        return *(own.astype(like.dtype) for own, like in gradients), *[None] * len(sources)

    def _transposed(self, large: Any, small: Any, precision: Any) -> Any:
        """`large.T @ small`, turned round so that a CPU copies only the small factor."""
        return self._product("...td,...ts->...ds", small, large.astype(small.dtype), precision).mT

    def _blocks(self, rows: int, keys: int, sources: Sequence[Any]) -> Any:
        """At run time: all pairs, the wanted ones first, and how many those are."""
        if self.pairs is not None:
            return None

        def extents(start: Any) -> tuple[Any, Any, Any]:
            counts, sees = self.logits.visible(Block(start, 0, self.rows, keys), sources)
            counts, sees = (
                jnp.broadcast_to(x, (*x.shape[:-2], self.rows, keys)) for x in (counts, sees)
            )
            others, at = (
                range(counts.ndim - 2),
                lax.broadcasted_iota(np.int32, counts.shape, counts.ndim - 1),
            )
            first, last = (
                jnp.where(counts, at, keys).min([*others, -1]),
                jnp.where(counts, at, 0).max([*others, -1]),
            )
            return first, last, sees.any(-1).all(others)

        first, last, sees = lax.map(extents, jnp.arange(0, rows, self.rows, dtype=np.int32))
        wanted = _wanted(jnp, first, last, sees, keys, (self.rows, self.keys))
        order = jnp.argsort(~wanted.ravel(), stable=True).astype(np.int32)
        return jnp.stack(jnp.divmod(order, np.int32(wanted.shape[1])), 1), wanted.sum(
            dtype=np.int32
        )

    def _over(self, blocks: Any, add: Callable[[Any, Block], Any], start: Any) -> Any:
        block = lambda pair: Block(pair[0] * self.rows, pair[1] * self.keys, self.rows, self.keys)
        if blocks is None:
            return lax.scan(lambda state, pair: (add(state, block(pair)), None), start, self.pairs)[
                0
            ]
        pairs, count = blocks
        return bounded_loop(
            lambda state, trip: add(state, block(pairs[trip])), start, count, len(pairs)
        )
