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
