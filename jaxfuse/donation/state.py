"""Finding the state: arguments, or parts of them, that come back updated."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jax.tree_util import PyTreeDef
from scipy import sparse
from scipy.sparse.csgraph import maximum_bipartite_matching

from jaxfuse import _jax
from jaxfuse._jax import Aval
from jaxfuse._jax.dispatch import Call
from jaxfuse.analysis.propagation import propagate
from jaxfuse.ir import primitives, reachable

# A subtree goes by the positions of its leaves. A match is an input subtree and an output subtree.
Match = tuple[range, range]

_KEEP_ALL = {"add", "add_any", "max", "min", "select_n", "clamp"}
_KEEP_FIRST = {
    *primitives.IDENTITIES,
    *primitives.RESHAPES,
    *("sub", "convert_element_type", "sharding_constraint", "reshard", "broadcast_in_dim"),
    *("scatter", "scatter-add", "dynamic_update_slice", "slice", "unstack", "split"),
    *("random_split", "random_fold_in", "random_wrap", "random_unwrap"),
}


def buffer_type(aval: Aval) -> Hashable:
    """Weak types don't count: a step counter often starts as a Python int. A ref equals nothing."""
    return (aval.shape, aval.dtype) if isinstance(aval, _jax.ShapedArray) else object()


def find_state(
    jaxpr: ClosedJaxpr, in_tree: PyTreeDef, out_tree: PyTreeDef
) -> tuple[list[Match], list[list[range]]]:
    """The matches that are state, and the groups of inputs for which that can't be told."""
    marks = [1 << index for index in range(len(jaxpr.in_avals))]
    depends_on = propagate(jaxpr, marks)
    built_on = functools.cache(lambda: propagate(jaxpr, marks, _updated_operands))

    def feeds(source: range, target: range) -> bool:
        return any(depends_on[o] >> i & 1 for i, o in zip(source, target))

    def is_updated(source: range, target: range) -> bool:
        return bool(built_on()[target[0]] >> source[0] & 1)

    matches: list[Match] = []
    unclear: list[list[range]] = []
    settled_inputs: set[int] = set()
    settled_outputs: set[int] = set()
    for tree, inputs, outputs in _alike(jaxpr, in_tree, out_tree):
        inputs = [leaves for leaves in inputs if leaves[0] not in settled_inputs]
        outputs = [leaves for leaves in outputs if leaves[0] not in settled_outputs]
        matched, tied = _match(inputs, outputs, feeds)
        settled_inputs.update(*tied, *(source for source, _ in matched))
        settled_outputs.update(*(target for _, target in matched))
        unclear += [list(tied)] if tied else []
        matched = [match for match in matched if match[0] not in tied]
        if tree.num_nodes == 1 and (matches or len(matched) > 1):
            # Beside other state, a bare array that only feeds a result of its own type is more
            # likely a batch and its prediction, or a coefficient and the loss.
            candidates = [source for source, _ in matched]
            matched, _ = _match(candidates, [target for _, target in matched], is_updated)
            unclear += [[source] for source in sorted({*candidates} - {*dict(matched)}, key=min)]
        matches += matched
    return sorted(matches, key=lambda match: match[0][0]), unclear


def state_before(call: Call) -> Any:
    """The call's result, with the argument that each leaf updates in its place, or `None`."""
    jaxpr = call.program.jaxpr
    matches, unclear = find_state(jaxpr, call.in_tree, call.out_tree)
    sources = {o: call.leaves[i] for match in matches for i, o in zip(*match)}
    # What is too doubtful to donate still counts here, if a result of its type is built on it.
    if doubtful := [i for group in unclear for leaves in group for i in leaves]:
        built_on = propagate(jaxpr, [1 << i for i in range(len(call.leaves))], _updated_operands)
        for o, aval in enumerate(call.out_avals):
            for i in doubtful:
                if built_on[o] >> i & 1 and buffer_type(call.in_avals[i]) == buffer_type(aval):
                    sources.setdefault(o, call.leaves[i])
    results: Any = call.out_tree
    return results.unflatten(map(sources.get, range(results.num_leaves)))


def _updated_operands(eqn: JaxprEqn) -> Iterable[int]:
    """The operands of which the result is an update: added to, scaled, selected or written into."""
    name = eqn.primitive.name
    if name in _KEEP_ALL:
        return range(len(eqn.invars))
    if name in ("mul", "div"):
        sides = (0, 1) if name == "mul" else (0,)
        return [side for side in sides if _is_scale(eqn.invars[1 - side], eqn.invars[side])]
    return [0] if name in _KEEP_FIRST else []


def _is_scale(factor: _jax.Atom, value: _jax.Atom) -> bool:
    return isinstance(factor, Literal) or factor.aval.ndim < value.aval.ndim


def _alike(
    jaxpr: ClosedJaxpr, in_tree: PyTreeDef, out_tree: PyTreeDef
) -> list[tuple[PyTreeDef, list[range], list[range]]]:
    """Each structure that comes with the same types in and out, with its places. Largest first."""
    arguments = [argument for kind in in_tree.children() for argument in kind.children()]
    places: dict[tuple[PyTreeDef, Hashable], list[list[range]]] = defaultdict(lambda: [[], []])
    for side, (roots, avals) in enumerate(
        [(arguments, jaxpr.in_avals), ([out_tree], jaxpr.out_avals)]
    ):
        types = tuple(map(buffer_type, avals))
        # Refs that the step closes over come before its arguments.
        start = len(types) - sum(root.num_leaves for root in roots)
        for tree, leaves in _subtrees(roots, start):
            places[tree, types[leaves.start : leaves.stop]][side].append(leaves)
    found = [
        (tree, sorted(inputs, key=min), sorted(outputs, key=min))
        for (tree, _), (inputs, outputs) in places.items()
        if inputs and outputs
    ]
    return sorted(found, key=lambda entry: -entry[0].num_nodes)


def _subtrees(roots: Sequence[PyTreeDef], start: int) -> Iterator[tuple[PyTreeDef, range]]:
    pending = deque([(roots, start)])
    while pending:
        siblings, start = pending.popleft()
        for tree in siblings:
            if tree.num_leaves:
                yield tree, range(start, start + tree.num_leaves)
                pending.append((tree.children(), start))
            start += tree.num_leaves


def _match(
    inputs: Sequence[range], outputs: Sequence[range], related: Callable[[range, range], bool]
) -> tuple[list[Match], dict[range, None]]:
    """As many related pairs as there can be, and the inputs that vie for too few outputs."""
    if not inputs or not outputs:
        return [], {}
    if len(inputs) == len(outputs) and all(map(related, inputs, outputs)):
        return list(zip(inputs, outputs)), {}
    edges = np.array([[related(source, target) for target in outputs] for source in inputs])
    output_of = maximum_bipartite_matching(sparse.csr_array(edges), perm_type="column")
    input_of = {target: source for source, target in enumerate(output_of) if target >= 0}
    # An input is in doubt if one that was left without an output could take its place.
    left = [i for i, target in enumerate(output_of) if target < 0 and edges[i].any()]
    doubtful = reachable(left, lambda i: (input_of[target] for target in np.flatnonzero(edges[i])))
    matched = [(inputs[source], outputs[target]) for target, source in input_of.items()]
    return matched, dict.fromkeys(inputs[i] for i in sorted(doubtful))
