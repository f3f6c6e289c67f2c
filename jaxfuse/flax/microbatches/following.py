"""Where the batch's axis goes in a gradient, and what one microbatch holds of each value."""

import dataclasses
from collections.abc import Iterator, Sequence

from jax.extend.core import Var, jaxpr_as_fun

from jaxfuse.analysis import purity
from jaxfuse.analysis.axes import Axis, AxisWalk, Spread
from jaxfuse.analysis.dimensions import can_cut, linear_rule
from jaxfuse.ir import Form, Graph, bodies, form_of, primitives, variables
from jaxfuse.ir.axis_rules import AxisRule, Part, Partial
from jaxfuse.transforms.splicing import Edit


@dataclasses.dataclass(frozen=True)
class Batch:
    """The inputs of a gradient's jaxpr: the parameters, the batch's leaves, and the cotangent."""

    params: Sequence[Var]
    leaves: Sequence[Var]
    seed: Var

    def backward(self, graph: Graph) -> set[int]:
        """The equations that are linear in the cotangent."""
        return graph.descendants(graph.consumers(self.seed))


def follow_batch(graph: Graph, batch: Batch, count: int) -> Spread:
    """Each of the `count` rows is a microbatch, so leaves may have different lengths."""
    rows, backward = AxisWalk(count, indexed=True), batch.backward(graph)
    seeds: list[Axis] = [(var, 0) for var in batch.leaves]
    spread = rows.spread(graph, seeds)
    while beyond := list(_beyond_mixers(graph, spread, backward, count)):
        seeds += beyond
        spread = rows.spread(graph, seeds)
    rules = spread.rules | _repeated_whole(graph, spread.rules)
    return Spread(spread.axes, rules | _merged_shares(graph, rules, backward))


def with_checkpoint_opened(graph: Graph, spread: Spread) -> Graph:
    """Opens a lone checkpoint that mixes the rows, as one around the loss and its mean does.

    Its values exist all at once anyway. Opening several would undo what they save.
    """
    with_rows = {var for var, _ in spread.axes}
    closed = [
        index
        for index, eqn in enumerate(graph.eqns)
        if form_of(eqn) is Form.CHECKPOINT and index not in spread.rules
        if with_rows.intersection(variables(eqn.invars))
    ]
    if len(closed) != 1:
        return graph
    edit, eqn = Edit(graph), graph.eqns[closed[0]]
    edit.replace(closed, jaxpr_as_fun(bodies(eqn)[0]), eqn.invars, eqn.outvars)
    return Graph(edit.finish())


def _beyond_mixers(graph: Graph, spread: Spread, backward: set[int], count: int) -> Iterator[Axis]:
    """Examples that were shuffled, joined or put through unknown code can be split again."""
    reached = {var: axis for var, axis in reversed(spread.axes)}
    for index, eqn in enumerate(graph.eqns):
        rule = spread.rules.get(index)
        picks = rule and rule.positional and rule.results == (Partial.SUM,)
        if index in backward or (rule and not picks):
            continue
        for operand in (var for var in variables(eqn.invars) if var in reached):
            axis = reached[operand]
            for var in (var for var in eqn.outvars if var not in reached and graph.consumers(var)):
                shape = getattr(var.aval, "shape", ())
                if len(shape) == operand.aval.ndim and shape[axis] and shape[axis] % count == 0:
                    reached[var] = axis
                    yield var, axis


def _parts(graph: Graph, rules: dict[int, AxisRule]) -> dict[Var, Part]:
    pairs = (zip(graph.eqns[index].outvars, rule.results) for index, rule in rules.items())
    return {var: part for each in pairs for var, part in each}


def _repeated_whole(graph: Graph, rules: dict[int, AxisRule]) -> dict[int, AxisRule]:
    """Work on what a loop over layers yields beside the rows, such as a key that it carries."""
    parts, found = _parts(graph, rules), {}
    for index, eqn in enumerate(graph.eqns):
        held = {parts[var] for var in variables(eqn.invars) if var in parts}
        is_simple = index not in rules and held == {None} and not bodies(eqn)
        if is_simple and purity.may_run_in_each_tile(eqn) and can_cut(eqn):
            found[index] = AxisRule((None,) * len(eqn.invars), (None,) * len(eqn.outvars))
            parts.update(dict.fromkeys(eqn.outvars))
    return found


def _merged_shares(
    graph: Graph, rules: dict[int, AxisRule], backward: set[int]
) -> dict[int, AxisRule]:
    """A weight that is used many times has one running sum for its gradient, not one for each use."""
    shares = {var for var, part in _parts(graph, rules).items() if part is Partial.SUM}
    able, merges = {}, []
    for index in sorted(backward - rules.keys()):
        eqn = graph.eqns[index]
        # Where two read a share, the sum is needed anyway.
        own = [v for v in variables(eqn.invars) if v in shares and len(graph.consumers(v)) == 1]
        if own and _keeps_digits(graph, index) and (rule := linear_rule(eqn)):
            able[index] = rule
            shares.update(eqn.outvars)
            merges += [index] * (len(own) > 1)
    needed = set(merges)
    for index in reversed(able):
        if index in needed:
            needed.update(graph.predecessors[index])
    return {index: rule for index, rule in able.items() if index in needed}


def _keeps_digits(graph: Graph, index: int) -> bool:
    """Shares are only moved, widened or added, and only in a type that is fit for a running sum."""
    eqn = graph.eqns[index]
    name, width = eqn.primitive.name, eqn.outvars[0].aval.dtype.itemsize
    if name in primitives.RESHAPES:
        return True
    widens = name == "convert_element_type" and width >= eqn.invars[0].aval.dtype.itemsize
    return width >= 4 and (widens or name == "add_any")
