"""The settings of `TileRows`."""

import dataclasses
from collections.abc import Iterable, Sequence

from jax.extend.core import ClosedJaxpr

from jaxfuse.arguments import check_count
from jaxfuse.context import Context
from jaxfuse.cost import Estimate
from jaxfuse.objective import Objective
from jaxfuse.passes.base import BuiltIn
from jaxfuse.transforms.actions import Action, Finder
from jaxfuse.transforms.tile_rows.finder import MOST_TILES, TileFinder


@dataclasses.dataclass(frozen=True)
class TileRows(BuiltIn):
    """Runs work whose large intermediates are independent row by row, a tile at a time.

    Forward and backward work of a tile run together in one `scan`, so nothing is recomputed. Where
    something between them mixes the rows, by default each gets its own loop if that is faster.
    Sums over the rows, weight gradients among them, accumulate in at least float32.

    Args:
        tiles: How many tiles, on each device. `None` tiles where that is estimated to cost no
            time, which is on a CPU.

    Example:
        >>> import jax, jax.numpy as jnp, jaxfuse
        >>> loss = lambda w, x: jax.nn.logsumexp(x @ w, -1).mean()
        >>> step = jaxfuse.fuse(jax.grad(loss), passes=[TileRows(4)])
        >>> "in 4 tiles" in str(step.explain(jnp.ones((16, 512)), jnp.ones((256, 16))))
        True

    Notes:
        It follows each axis of the largest buffers, into `scan`, `cond` and `checkpoint` too. A tile loop
        holds the equations that the axis passes unmixed: the loss head or the whole pass, along the batch or
        the sequence. Rows left over form one more tile, which lengthens compilation. Random bits are drawn
        outside the loop, so dropout's masks are `jit`'s.

        With `None` it acts where the temporaries pass 128 MiB, outside loops of unknown length. It then
        also makes the largest values that are left in tiles that fit the cache, as a `memory_limit` does.

        - Batch statistics, a contrastive loss, a sort along the rows, an effect, a collective or an unknown
          primitive ends a tile loop, and the report names it. So does a sum over the rows in `float16` or
          less inside a `scan`, `cond` or `checkpoint`, where a tile's share may overflow.
        - A loss that isn't linear in a sum over the rows, such as `sqrt(mean(...))`, makes the backward
          pass wait for all of them.
        - On several devices the axis must itself be sharded, and each device tiles its own rows inside a
          `shard_map`. All weights are gathered before the loop, and gradients reduced after it, which can
          raise the peak with tensor-parallel weights. A result with no stated sharding may get another
          than under `jit`. A body that holds a `while`, a linear solve, a `shard_map`, a `device_put` or
          a `jit` with shardings is declined, and `unreduced` values stay outside.
        - An outer `grad` is right, but stores every tile. Under any outer transformation a loop that holds
          a custom VJP is declined, and so is one in a checked `shard_map` with an axis that splits nothing.
    """

    tiles: int | None = None

    def __post_init__(self) -> None:
        if self.tiles is not None:
            check_count("tiles", self.tiles)

    @property
    def is_forced(self) -> bool:
        return self.tiles is not None

    def variants(self) -> Sequence[Finder]:
        counts = (2**power for power in range(1, MOST_TILES.bit_length()))
        return [TileRows(count) for count in counts if count > (self.tiles or 0)]

    def stronger(self, jaxpr: ClosedJaxpr, estimate: Estimate, aim: float) -> Iterable[Finder]:
        # Two tiles may save less than their totals take.
        return self.variants()[: 1 if self.tiles else 3]

    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterable[Action]:
        if self.tiles == 1:
            context.declined("one tile is the whole")
            return []
        return TileFinder(self.tiles and int(self.tiles)).find(jaxpr, context, objective)

    def after(self, action: Action, before: ClosedJaxpr) -> Finder | None:
        return TileFinder(self.tiles and int(self.tiles)).after(action, before)
