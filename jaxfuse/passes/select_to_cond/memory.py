"""What a `cond` does to peak memory."""

from collections.abc import Collection

import numpy as np

from jaxfuse.graph import Graph, Timeline, bodies, nbytes
from jaxfuse.graph.scheduling import frugal_peak

# The part of the peak, arguments included, that is worth a scheduler which overlaps less.
_WORTH_SCHEDULING = 0.05


def peak_bytes(graph: Graph, in_place: Collection[int] = ()) -> int:
    """The most bytes held beyond the inputs. The outputs at `in_place` reuse an input's buffer.

    `Timeline` charges a `cond` for all its results while its body runs. XLA lends a result's
    buffer to temporaries until the result is written, and that matters for a whole layer.
    """
    live = Timeline(graph).live.copy()
    written = np.zeros_like(live)
    reused = set()
    for position, atom in enumerate(graph.outvars):
        if position in in_place:
            reused.add(id(atom))
        else:
            written[graph.producer_of(atom) or 0] += nbytes(atom)
    for index, eqn in enumerate(graph.eqns):
        if eqn.primitive.name == "cond":
            branches = [Graph(body) for body in bodies(eqn)]
            free = {i for i, var in enumerate(eqn.outvars) if id(var) in reused}
            results = sum(nbytes(var) for i, var in enumerate(eqn.outvars) if i not in free)
            charged = results + max(Timeline(branch).peak for branch in branches)
            live[index] += max(peak_bytes(branch, free) for branch in branches) - charged
    return int((live + written.cumsum()).max())


def needs_frugal_scheduler(graph: Graph) -> bool:
    """Whether the peak lies in a `cond`, and falls if independent work there takes turns.

    A branch gets all its operands at once, so XLA:CPU's usual scheduler starts on all of them.
    """
    timeline = Timeline(graph)
    if graph.eqns[timeline.peak_index].primitive.name != "cond":
        return False
    whole = timeline.peak + sum(map(nbytes, graph.invars))
    return timeline.peak - frugal_peak(graph) >= _WORTH_SCHEDULING * whole
