"""What may be a mask: a value whose entries decide, row by row, what an equation throws away.

These are guesses. `masked.py` proves what follows from one.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxfuse._jax import Atom
from jaxfuse.analysis.rows import Rows, rule_along
from jaxfuse.analysis.zeros import is_zero, keeps_values
from jaxfuse.ir import Family, Graph, is_array, rule_for

# A mask is followed back through so many equations that compute, and may have so many groups.
_DEEPEST, _MOST_GROUPS = 5, 512
PICKERS = frozenset({"gather", "scatter", "scatter-add"})


@dataclasses.dataclass(frozen=True)
class Unlike:
    """Any index of so many `cases` but this one, as that of a `switch` in the rows that skip a branch."""

    number: int
    cases: int


@dataclasses.dataclass(frozen=True)
class Mask:
    """A row is dropped if all of its entries in `var` are `off`.

    Attributes:
        picker: If there is one, `var` holds its indices, and the rows that these don't name are
            dropped. They are rows of its operand.
    """

    var: Var
    rows: Rows
    off: Any = 0
    picker: JaxprEqn | None = None


def masks_at(graph: Graph, index: int) -> Iterator[Mask]:
    """Those that the equation may apply, the nearest first, each without and then with groups."""
    eqn = graph.eqns[index]
    name, first = eqn.primitive.name, eqn.invars[:1]
    if name in PICKERS and isinstance(indices := eqn.invars[1], Var) and (axes := picked_axes(eqn)):
        yield from (Mask(indices, rows, picker=eqn) for rows in _grouped(first[0], sorted(axes)))
    elif name == "select_n":
        cases = range(len(eqn.invars) - 1)
        for off in cases if len(cases) == 2 else (Unlike(at, len(cases)) for at in cases):
            yield from _origins(graph, first[0], _long_axes(first[0]), off, _DEEPEST)
    elif name in ("mul", "dot_general"):
        for atom in eqn.invars:
            yield from _origins(graph, atom, _long_axes(atom), 0, _DEEPEST)


def picked_axes(eqn: JaxprEqn) -> tuple[int, ...] | None:
    """The operand's axes that a gather or a scatter goes along with its indices, or indexes singly."""
    numbers, shape = eqn.params["dimension_numbers"], eqn.invars[0].aval.shape
    if eqn.primitive.name == "gather":
        indexed = numbers.start_index_map
        is_single = all(eqn.params["slice_sizes"][axis] == 1 for axis in indexed)
    else:
        indexed = numbers.scatter_dims_to_operand_dims
        is_single = {*indexed} <= {*numbers.inserted_window_dims}
    axes = tuple(map(int, (*numbers.operand_batching_dims, *indexed)))
    return axes if is_single and indexed and math.prod(shape) else None


def picks_alike(first: JaxprEqn, second: JaxprEqn) -> bool:
    """Whether both name the same entries, in operands that have those on the same axes."""

    def entries(eqn: JaxprEqn) -> Any:
        axes, shape = picked_axes(eqn), eqn.invars[0].aval.shape
        return axes and (axes, [shape[axis] for axis in axes], index_batching_axes(eqn))

    is_picker = second.primitive.name in PICKERS and second.invars[1] is first.invars[1]
    return is_picker and entries(first) == entries(second)


def index_batching_axes(eqn: JaxprEqn) -> tuple[int, ...]:
    kind = "start" if eqn.primitive.name == "gather" else "scatter"
    return tuple(getattr(eqn.params["dimension_numbers"], f"{kind}_indices_batching_dims"))


def moves_values(eqn: JaxprEqn) -> bool:
    return keeps_values(eqn) and rule_for(eqn).family is not Family.INDEXING


def zero_sources(graph: Graph, eqn: JaxprEqn) -> list[tuple[int, int]]:
    """The operands that may make the result zero, each with the value that does."""
    name = eqn.primitive.name
    if name == "select_n" and len(eqn.invars) == 3:
        return [(0, off) for off in (0, 1) if is_zero(graph, eqn.invars[1 + off])]
    if name in ("mul", "dot_general"):
        return [(0, 0), (1, 0)]
    return [(0, 0)] * (name in ("div", "neg", "reduce_sum"))


def _long_axes(atom: Atom) -> list[int]:
    return [axis for axis, n in enumerate(getattr(atom.aval, "shape", ())) if n > 1]


def _grouped(atom: Atom, axes: Sequence[int]) -> Iterator[Rows]:
    axes = [axis for axis in axes if atom.aval.shape[axis] > 1]
    few = (axis for axis in axes if len(axes) > 1 and atom.aval.shape[axis] <= _MOST_GROUPS)
    return (Rows.of(atom, axes, group) for group in (None, *few) if axes)


def _origins(graph: Graph, atom: Atom, axes: list[int], off: Any, depth: int) -> Iterator[Mask]:
    """Of values that are only moved, the earliest stands for all."""
    if not axes or not isinstance(atom, Var) or not is_array(atom) or not np.prod(atom.aval.shape):
        return
    eqn = graph.maker(atom)
    negates = bool(eqn and eqn.primitive.name == "not" and atom.aval.dtype == bool)
    if eqn and (negates or _is_copy(eqn, off)) and (own := _axes_in(eqn, 0, axes)) is not None:
        yield from _origins(graph, eqn.invars[0], own, 1 - off if negates else off, depth)
        return
    yield from (Mask(atom, rows, off) for rows in _grouped(atom, axes))
    for at, value in zero_sources(graph, eqn) if eqn and off == 0 and depth else ():
        assert eqn
        yield from _origins(graph, eqn.invars[at], _axes_in(eqn, at, axes) or [], value, depth - 1)


def _is_copy(eqn: JaxprEqn, off: Any) -> bool:
    """Whether the operand is `off` wherever the result is."""
    if not moves_values(eqn):
        return False
    before, after = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
    keeps_zero = off == 0 and after != np.dtype(bool)
    return before == after or keeps_zero or (before == np.dtype(bool) and off in (0, 1))


def _axes_in(eqn: JaxprEqn, operand: int, axes: list[int]) -> list[int] | None:
    """What these axes of the result are in an operand. It may lack some."""
    rules = [rule_along(eqn, len(eqn.invars), axis) for axis in axes]
    if all(rules):
        return [part for rule in rules if rule and type(part := rule.operands[operand]) is int]
    takes_all = eqn.primitive.name == "reshape" and axes == _long_axes(eqn.outvars[0])
    return _long_axes(eqn.invars[0]) if takes_all else None
