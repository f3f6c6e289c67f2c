"""An estimate of which buffers exist when. Only XLA knows the real figure."""

from collections.abc import Iterable

import numpy as np
from jax.extend.core import Var

from jaxfuse.graph import primitives
from jaxfuse.graph.bodies import bodies
from jaxfuse.graph.costs import nbytes, size
from jaxfuse.graph.dependencies import Graph, variables

_VIEWS = primitives.IDENTITIES | primitives.RESHAPES
_GENERATED = frozenset({"broadcast_in_dim", "iota"})
_FUSING = primitives.ELEMENTWISE | primitives.REDUCTIONS | _VIEWS | _GENERATED


class Timeline:
    """The temporaries alive at each equation, if they run in order and fuse as XLA's tend to.

    Inputs and outputs are not temporaries. A loop or call adds the peak of its body.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        # Each value that gets a buffer, with the last equation that reads that buffer.
        self.last_read = _buffers(graph)
        self._inner_peaks = {
            index: max(Timeline(Graph(body)).peak for body in inner)
            for index, eqn in enumerate(graph.eqns)
            if (inner := bodies(eqn))
        }
        self.live = self.live_of(self.last_read, self._inner_peaks)
        self.peak_index = int(self.live.argmax())
        self.peak: int = int(self.live[self.peak_index])

    def live_of(self, values: Iterable[Var], calls: Iterable[int] = ()) -> np.ndarray:
        """The bytes that these values and these equations' bodies hold at each equation, and after."""
        change = np.zeros(len(self.graph.eqns) + 2, np.int64)
        for var in dict.fromkeys(values):
            if var in self.last_read:
                change[self.graph.producer[var]] += nbytes(var)
                change[self.last_read[var] + 1] -= nbytes(var)
        live = np.cumsum(change[:-1])
        for index in self._inner_peaks.keys() & calls:
            live[index] += self._inner_peaks[index]
        return live

    def live_at(self, index: int) -> list[Var]:
        """The buffers that exist while equation `index` runs, largest first."""
        producer = self.graph.producer
        alive = [var for var, end in self.last_read.items() if producer[var] <= index <= end]
        return sorted(alive, key=nbytes, reverse=True)


def _buffers(graph: Graph) -> dict[Var, int]:
    last_read: dict[Var, int] = {}
    # Going backwards: when an equation really runs, and whether it wants its operands in memory.
    runs_at = list(range(len(graph.eqns)))
    reads_memory = [eqn.primitive.name not in _FUSING for eqn in graph.eqns]
    for index in reversed(range(len(graph.eqns))):
        eqn = graph.eqns[index]
        name = eqn.primitive.name
        for var in eqn.outvars:
            readers = graph.consumers(var)
            if var in graph.returned or not readers:
                continue
            end = max(runs_at[reader] for reader in readers)
            stored = any(reads_memory[reader] for reader in readers)
            if name in _VIEWS or name in _GENERATED:
                runs_at[index], reads_memory[index] = end, stored and name in _VIEWS
            elif stored or name not in primitives.ELEMENTWISE:
                last_read[var] = end
            elif len(readers) == 1 or _is_repeated(graph, index):
                runs_at[index] = end
            else:
                last_read[var] = end
    return last_read


def _is_repeated(graph: Graph, index: int) -> bool:
    """Whether XLA would redo the equation in each reader, which then reads no more than before."""
    eqn = graph.eqns[index]
    full = [var for var in variables(eqn.invars) if size(var) == size(eqn.outvars[0])]
    return eqn.primitive.name in primitives.ARITHMETIC and len(full) <= 1
