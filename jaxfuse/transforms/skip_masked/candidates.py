"""The masks that are worth a proof, and how many rows each may keep."""

from collections.abc import Collection, Iterator

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxfuse._jax import Atom
from jaxfuse.analysis.masks import PICKERS, Mask, masks_at, moves_values, zero_sources
from jaxfuse.analysis.odds import probability
from jaxfuse.analysis.zeros import Constants
from jaxfuse.ir import Family, Graph, is_array, rule_for, size, variables

# A weighted value is summed within so many equations.
_FARTHEST = 4


class Candidates:
    """Any factor may be zero, but only a bool, or the numbers that the step is given, is likely to be.

    Attributes:
        given: The values that are only moved, cut or scaled from the step's inputs.
    """

    def __init__(self, graph: Graph, inputs: Collection[Var]) -> None:
        self.graph, self.given, self._chosen = graph, set(inputs), set[Var]()
        for eqn in graph.eqns:
            cuts = rule_for(eqn).family is Family.INDEXING or moves_values(eqn)
            sources = [eqn.invars[at] for at, _ in zero_sources(graph, eqn)]
            sources = variables(eqn.invars[:1] if cuts else sources)
            if not self.given.isdisjoint(sources) and self._scales(eqn):
                self.given.update(eqn.outvars)
            if any(var in self._chosen or _is_bool(var) for var in sources):
                self._chosen.update(eqn.outvars)

    def __iter__(self) -> Iterator[tuple[int, int, Mask]]:
        """Each mask once, with the first equation that may apply it and its number there."""
        seen = set()
        for index, eqn in enumerate(self.graph.eqns):
            for number, mask in enumerate(
                masks_at(self.graph, index) if self._may_mask(eqn) else ()
            ):
                key = (
                    mask.var,
                    frozenset(mask.rows.held),
                    mask.rows.group,
                    mask.off,
                    not mask.picker,
                )
                if key not in seen and (not self.is_weights(mask) or self._weighs(mask, index)):
                    seen.add(key)
                    yield index, number, mask

    def is_weights(self, mask: Mask) -> bool:
        return not mask.picker and mask.off == 0 and not _is_bool(mask.var)

    def most_kept(self, mask: Mask, constants: Constants) -> float | None:
        """The share of the rows, where the program itself says so. No result relies on it."""
        if mask.picker:
            return min(size(mask.var) / mask.var.aval.shape[-1] / mask.rows.total, 1)
        if not _is_bool(mask.var) or not (test := self.graph.maker(mask.var)):
            return None
        if (chance := probability(self.graph, mask.var, constants)) is None:
            lengths = [n for atom in test.invars if (n := self._classes(atom)) > 1]
            if test.primitive.name != "eq" or not lengths:
                return None
            chance = 1 / lengths[0]
        return min((1 - chance if mask.off else chance) * size(mask.var) / mask.rows.total, 1)

    def _classes(self, atom: Atom) -> int:
        """Of a one-hot's counter. `grad` takes it out of a loop, whose body then gets it as an input."""
        origin = self.graph.origin(atom, moves_values)
        if eqn := self.graph.maker(origin):
            return origin.aval.shape[eqn.params["dimension"]] if eqn.primitive.name == "iota" else 0
        is_counter = isinstance(origin, Var) and origin not in self.given
        return size(origin) if is_counter and origin.aval.shape[-1:] == (size(origin),) else 0

    def _scales(self, eqn: JaxprEqn) -> bool:
        """Rather than combine: a product with a parameter is an activation."""
        if eqn.primitive.name in ("dot_general", "reduce_sum"):
            return False
        arrays = [var for var in variables(eqn.invars) if size(var) > 1]
        return eqn.primitive.name != "mul" or self.given.issuperset(arrays)

    def _may_mask(self, eqn: JaxprEqn) -> bool:
        name, operands = eqn.primitive.name, variables(eqn.invars)
        if name in PICKERS or name == "select_n":
            return name != "gather" or not self.given.issuperset(operands[:1])
        if name not in ("mul", "dot_general") or self.given.issuperset(operands):
            return False
        is_entrywise = name == "mul" or size(eqn.invars[0]) == size(eqn.invars[1])
        weights = (var for var in operands if is_entrywise and var in self.given and size(var) > 1)
        return any(weights) or not self._chosen.isdisjoint(operands)

    def _weighs(self, mask: Mask, index: int) -> bool:
        """Whether it weighs a loss for each row, or the terms of one sum, and is no layer's scale."""
        eqn = self.graph.eqns[index]
        if eqn.primitive.name == "select_n":
            return True
        if mask.var not in self.given:
            return False
        if max(map(size, eqn.invars)) == mask.rows.total:
            return True
        for _ in range(_FARTHEST):
            if not (readers := self.graph.consumers(eqn.outvars[0])) or size(eqn.outvars[0]) == 1:
                break
            eqn = self.graph.eqns[readers[0]]
        return bool(eqn.outvars) and size(eqn.outvars[0]) == 1


def _is_bool(var: Var) -> bool:
    return is_array(var) and var.aval.dtype == np.bool_
