"""Which values to store for later, and which to compute again."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from jax.extend.core import JaxprEqn, Var
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from jaxfuse.analysis import purity
from jaxfuse.analysis.ties import Run, Ties
from jaxfuse.cost import Target
from jaxfuse.cost.work import weighted_flops
from jaxfuse.ir import Family, Graph, bodies, nbytes, primitives, rule_for, variables

_WITHOUT_RULES = {"random_fold_in", "random_split", "random_unwrap", "random_wrap"}
_WITHOUT_RULES |= {"optimization_barrier", "platform_index", "random_seed", "retype_varying"}
# If so many cuts each break another tie, all is stored.
_MOST_ATTEMPTS = 16
# SciPy's capacities are 32-bit.
_UNBOUNDED, _TOTAL = 2**31 - 1, 2**30


@dataclasses.dataclass(frozen=True)
class Cut:
    """The equations to run again, and the values that they and the later readers start from."""

    repeated: list[int]
    stored: list[Var]


def can_repeat(eqn: JaxprEqn) -> bool:
    """Whether the equation is known to do nothing but give the same result again."""
    name = eqn.primitive.name
    # A custom VJP may clip, so an outer gradient must not reach it in two halves.
    if bodies(eqn) and name not in primitives.CUSTOM_VJPS:
        repeats = all(can_repeat(inner) for body in bodies(eqn) for inner in body.eqns)
        return repeats and purity.is_pure_and_local(eqn, rules=True)
    if purity.has_checked_key(eqn):
        return False
    # Not a kernel, whose work may have no price.
    has_rules = rule_for(eqn).axes is not None and rule_for(eqn).family is not Family.OTHER
    is_known = has_rules or name in _WITHOUT_RULES
    return is_known and purity.is_pure_and_local(eqn)


def cheapest_cut(
    ties: Ties,
    target: Target,
    region: Collection[int],
    needed: Sequence[Var],
    flops_per_byte: float,
    free: Collection[Var],
    pinned: Collection[Var] = (),
) -> Cut:
    """Supplies `needed` to the equations outside `region` of `ties.graph`, at the least cost.

    A stored byte costs as much as `flops_per_byte`. Only equations in `region` are repeated, and
    none that yields a `pinned` value. Values in `free` are at hand anyway. No tie is broken.
    """
    graph = ties.graph
    allowed = {
        index
        for index in region
        if can_repeat(graph.eqns[index]) and not any(v in pinned for v in graph.eqns[index].outvars)
    }
    is_remade = lambda i: i in allowed and not any(var in free for var in graph.eqns[i].outvars)
    work = {index: weighted_flops(graph.eqns[index], target) for index in allowed}
    together: set[tuple[int, int]] = set()
    for attempt in itertools.count():
        cut = _minimum_cut(
            graph, {i: work[i] for i in sorted(allowed)}, needed, flops_per_byte, free, together
        )
        if not (broken := list(ties.broken_by(Run.of(graph, cut.repeated, needed, region)))):
            break
        for tie in broken:
            pairs = {(index, tie.at) for index in tie.between}
            if attempt >= _MOST_ATTEMPTS:
                allowed.clear()
            elif tie.at not in cut.repeated:
                allowed -= tie.through
            elif pairs <= together or not all(map(is_remade, tie.between)):
                allowed.discard(tie.at)
            else:
                together |= pairs
        for earlier, later in sorted(together, key=lambda pair: pair[1]):
            if earlier not in allowed:
                allowed.discard(later)
    return cut


def _minimum_cut(
    graph: Graph,
    repeatable: Mapping[int, float],
    needed: Sequence[Var],
    flops_per_byte: float,
    free: Collection[Var],
    together: Collection[tuple[int, int]],
) -> Cut:
    """The repeated equations lie on the sink's side. Of each pair, the second needs the first.

    `repeatable` has the `weighted_flops` of each equation that may be repeated.
    """
    values = variables([*needed, *(atom for i in repeatable for atom in graph.eqns[i].invars)])
    source, sink = 0, 1
    eqn_node = {index: 2 + n for n, index in enumerate(repeatable)}
    value_node = {var: 2 + len(eqn_node) + n for n, var in enumerate(values)}
    costs: dict[tuple[int, int], float] = {}
    needs = {(value_node[var], sink) for var in needed}
    needs.update((eqn_node[first], eqn_node[then]) for first, then in together if then in eqn_node)
    for index, node in eqn_node.items():
        costs[source, node] = repeatable[index]
        needs.update((value_node[var], node) for var in variables(graph.eqns[index].invars))
    for var, node in value_node.items():
        origin = eqn_node.get(graph.producer.get(var, -1), source)
        costs[origin, node] = 0 if var in free else flops_per_byte * nbytes(var)
    early = _source_side(costs, needs, 2 + len(eqn_node) + len(values))

    repeated: set[int] = set()
    stored: dict[Var, None] = {}
    pending = list(needed)
    while pending:
        index = graph.producer.get(var := pending.pop(), -1)
        if var in free or index not in eqn_node or eqn_node[index] in early:
            stored[var] = None
        elif index not in repeated:
            repeated.add(index)
            pending += variables(graph.eqns[index].invars)
    return Cut(sorted(repeated), [var for var in stored if graph.producer.get(var) not in repeated])


def _source_side(
    costs: Mapping[tuple[int, int], float], unbounded: Collection[tuple[int, int]], nodes: int
) -> set[int]:
    """The nodes on node 0's side of a minimum cut between it and node 1."""
    scale = (_TOTAL - len(costs)) / max(sum(costs.values()), 1)
    capacities = {edge: int(np.ceil(cost * scale)) for edge, cost in costs.items()}
    capacities |= dict.fromkeys(unbounded, _UNBOUNDED)
    starts, ends = np.array([*capacities], np.int32).reshape(-1, 2).T
    weights = np.array([*capacities.values()], np.int32)
    network = sparse.csr_array((weights, (starts, ends)), shape=(nodes, nodes))
    unused = network.astype(np.int64) - maximum_flow(network, 0, 1).flow
    unused.eliminate_zeros()
    return set(breadth_first_order(unused, 0, return_predecessors=False).tolist())
