"""Equations that read a few entries of an array, or place a few among zeros, and which entries.

A diagonal, a slice and gathered rows are all a `Pick`: for some axes, a column of positions.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal as Word
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Var
from jax.lax import GatherScatterMode

from jaxfuse._jax import Atom
from jaxfuse.analysis.zeros import is_zero, uniform_value
from jaxfuse.ir import Graph, is_array, size, variables

# So many equations are followed back from an index.
_DEEPEST = 12


@dataclasses.dataclass(frozen=True)
class Count:
    """`start`, and on in steps. Each position comes `repeats` times, and after `period` they recur."""

    start: int
    step: int
    repeats: int = 1
    period: int | None = None


@dataclasses.dataclass(frozen=True)
class Lookup:
    """One column of an array of indices, each clipped to `last`."""

    source: Var
    column: int
    last: int


@dataclasses.dataclass(frozen=True)
class Offset:
    """Neighbours from a start that is known at run time, and clipped to `last`."""

    source: Var
    last: int


Column = Count | Lookup | Offset


class Pick(NamedTuple):
    """`length` entries. Each holds all of the axes that have no column."""

    length: int
    columns: tuple[Column | None, ...]

    @property
    def axes(self) -> list[int]:
        return [axis for axis, each in enumerate(self.columns) if each]

    @property
    def sources(self) -> list[Var]:
        return variables(each.source for each in self.columns if isinstance(each, Lookup | Offset))

    def share(self, atom: Atom) -> float:
        """Of the value's elements."""
        lengths = [atom.aval.shape[axis] for axis in self.axes]
        return self.length / math.prod(lengths) if lengths else 1


class Indexed(NamedTuple):
    """How a `gather` or a `scatter` lays its entries out.

    Attributes:
        batches: For each batching axis of the indices, that of the operand.
        windows: For each axis of the entries that the operand has too, the operand's.
        outside: What becomes of an index that is out of range.
    """

    operand: Atom
    indices: Var
    targets: Sequence[int]
    batches: dict[int, int]
    windows: dict[int, int]
    outside: Word["clip", "fill", "drop"]

    @property
    def rows(self) -> tuple[int, ...]:
        return self.indices.aval.shape[:-1]

    @property
    def lookups(self) -> list[Lookup]:
        lengths = (self.operand.aval.shape[axis] for axis in self.targets)
        return [Lookup(self.indices, column, n - 1) for column, n in enumerate(lengths)]


def indexed(eqn: JaxprEqn) -> Indexed | None:
    """Of a `gather` or `scatter-add` that takes one place on each indexed axis, and all of the others."""
    if (name := eqn.primitive.name) not in ("gather", "scatter-add"):
        return None
    (operand, indices), mode = eqn.invars[:2], eqn.params["mode"]
    window, dropped, targets, batched, along = eqn.params["dimension_numbers"]
    shape, entries = operand.aval.shape, eqn.outvars[0] if name == "gather" else eqn.invars[2]
    own = (axis for axis in range(len(shape)) if axis not in (*dropped, *batched))
    windows = dict(zip(map(int, window), own))
    is_whole = all(
        entries.aval.shape[at] == (1 if axis in targets else shape[axis])
        for at, axis in windows.items()
    )
    is_whole = is_whole and all(shape[a] == 1 for a in dropped if a not in targets)
    fits = size(entries) and targets and all(1 < shape[axis] < 2**31 for axis in targets)
    if not (is_whole and fits and isinstance(indices, Var)) or mode is GatherScatterMode.ONE_HOT:
        return None
    outside: Word["clip", "fill", "drop"] = "clip"
    if name == "gather" and mode is GatherScatterMode.FILL_OR_DROP:
        outside = "fill"
    elif name != "gather" and mode is not GatherScatterMode.CLIP:
        outside = "drop"
    batches = dict(zip(map(int, along), map(int, batched)))
    return Indexed(operand, indices, [*map(int, targets)], batches, windows, outside)


def read_by(graph: Graph, eqn: JaxprEqn) -> Pick | None:
    """The entries of its first operand that the equation yields. Of a slice, on its narrowest axis."""
    name = eqn.primitive.name
    if name == "gather":
        return _of_indices(graph, eqn)
    if name not in ("slice", "dynamic_slice"):
        return None
    whole, part = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    if name == "dynamic_slice":
        return _of_window(graph, whole, part, eqn.invars[1:])
    steps = eqn.params["strides"] or [1] * len(whole)
    return _on_narrowest(whole, part, [*map(Count, eqn.params["start_indices"], steps)])


def placed_by(graph: Graph, eqn: JaxprEqn) -> Pick | None:
    """The entries of its result beside which all is zero."""
    name = eqn.primitive.name
    if name == "scatter-add":
        return _of_indices(graph, eqn) if is_zero(graph, eqn.invars[0]) else None
    if name == "dynamic_update_slice" and is_zero(graph, eqn.invars[0]):
        return _of_window(graph, eqn.invars[0].aval.shape, eqn.invars[1].aval.shape, eqn.invars[2:])
    if name == "pad" and is_zero(graph, eqn.invars[1]):
        config = eqn.params["padding_config"]
        if all(low >= 0 and high >= 0 for low, high, _ in config):
            counts = [Count(int(low), int(between) + 1) for low, _, between in config]
            return _on_narrowest(eqn.outvars[0].aval.shape, eqn.invars[0].aval.shape, counts)
    return None


def kept_by_diagonal(graph: Graph, eqn: JaxprEqn) -> tuple[Pick, Atom] | None:
    """Of a choice by an identity matrix, or a product with one: the entries, and of which operand."""
    if eqn.primitive.name == "select_n" and len(eqn.invars) == 3 and is_zero(graph, eqn.invars[1]):
        pairs = [(eqn.invars[0], eqn.invars[2])]
    elif eqn.primitive.name == "mul":
        pairs = [(eqn.invars[at], eqn.invars[1 - at]) for at in (0, 1)]
    else:
        return None
    shape = eqn.outvars[0].aval.shape
    for mask, value in pairs if len(shape) > 1 else ():
        if value.aval.shape != shape or not (gap := _gap(graph, mask)):
            continue
        if sorted(each for each in gap.slopes if each) == [-1, 1]:
            down, across = gap.slopes.index(1), gap.slopes.index(-1)
            starts = {down: max(-gap.first, 0), across: max(gap.first, 0)}
            if (count := min(shape[axis] - start for axis, start in starts.items())) > 0:
                own = (Count(starts[a], 1) if a in starts else None for a in range(len(shape)))
                return Pick(count, tuple(own)), value
    return None


def _of_indices(graph: Graph, eqn: JaxprEqn) -> Pick | None:
    if not (view := indexed(eqn)):
        return None
    count, columns = math.prod(view.rows), dict[int, Column]()
    for axis, lookup in zip(view.targets, view.lookups):
        columns[axis] = _counted(graph, lookup) or lookup
    for at, axis in view.batches.items():
        if (length := view.rows[at]) > 1:
            behind = math.prod(view.rows[at + 1 :])
            columns[axis] = Count(0, 1) if length == count else Count(0, 1, behind, length)
    return Pick(count, tuple(map(columns.get, range(view.operand.aval.ndim))))


def _counted(graph: Graph, lookup: Lookup) -> Count | None:
    """If the column is a range within bounds, as those of a diagonal are."""
    part: Atom = lookup.source
    *rows, width = part.aval.shape
    if width > 1:
        joined = graph.maker(part)
        if not joined or joined.primitive.name != "concatenate" or len(joined.invars) != width:
            return None
        part = joined.invars[lookup.column]
    if len(rows) != 1 or part.aval.shape != (*rows, 1) or not (line := _affine(graph, part)):
        return None
    first, step = line.first, line.slopes[0]
    within = first >= 0 and first + step * (rows[0] - 1) <= lookup.last
    return Count(first, step) if step > 0 and within else None


def _of_window(
    graph: Graph, whole: Sequence[int], part: Sequence[int], starts: Sequence[Atom]
) -> Pick | None:
    def column(start: Atom, last: int) -> Column | None:
        if (known := uniform_value(graph, start)) is not None:
            return Count(min(max(int(known), 0), last), 1)
        return Offset(start, last) if isinstance(start, Var) else None

    if len(starts) != len(whole):
        return None
    return _on_narrowest(whole, part, [column(s, w - p) for s, w, p in zip(starts, whole, part)])


def _on_narrowest(
    whole: Sequence[int], part: Sequence[int], columns: Sequence[Column | None]
) -> Pick | None:
    if not math.prod(part) or tuple(part) == tuple(whole):
        return None
    axis = min(range(len(whole)), key=lambda at: part[at] / whole[at])
    own = tuple(each if at == axis else None for at, each in enumerate(columns))
    return Pick(part[axis], own) if columns[axis] else None


class _Line(NamedTuple):
    """Integers that are `first` at the origin, and grow by `slopes` along the axes."""

    first: int
    slopes: tuple[int, ...]

    def plus(self, other: "_Line", sign: int) -> "_Line":
        rank = max(len(self.slopes), len(other.slopes))
        pairs = zip(self.slopes or [0] * rank, other.slopes or [0] * rank)
        return _Line(self.first + sign * other.first, tuple(a + sign * b for a, b in pairs))

    def spread(self, broadcast: JaxprEqn) -> "_Line":
        slopes = dict(zip(broadcast.params["broadcast_dimensions"], self.slopes))
        axes = range(broadcast.outvars[0].aval.ndim)
        return _Line(self.first, tuple(slopes.get(axis, 0) for axis in axes))

    def bounds(self, shape: Sequence[int]) -> tuple[int, int]:
        ends = [slope * (length - 1) for slope, length in zip(self.slopes, shape)]
        return (
            self.first + sum(min(each, 0) for each in ends),
            self.first + sum(max(each, 0) for each in ends),
        )


def _gap(graph: Graph, mask: Atom) -> _Line | None:
    """What is zero exactly where the mask is set."""
    if not (eqn := graph.maker(mask)):
        return None
    if (name := eqn.primitive.name) == "eq":
        left, right = (_affine(graph, atom) for atom in eqn.invars)
        return left and right and left.plus(right, -1)
    if name in ("broadcast_in_dim", "convert_element_type", "pvary"):
        gap = _gap(graph, eqn.invars[0])
        return gap and (gap.spread(eqn) if name == "broadcast_in_dim" else gap)
    return None


def _affine(graph: Graph, atom: Atom, depth: int = _DEEPEST) -> _Line | None:
    """`None` also if it would wrap around."""
    if not depth or not is_array(atom) or atom.aval.dtype.kind not in "iu":
        return None
    if not (line := _followed(graph, atom, depth - 1)):
        return None
    (low, high), limits = line.bounds(atom.aval.shape), np.iinfo(atom.aval.dtype)
    return line if limits.min <= low and high <= limits.max else None


def _followed(graph: Graph, atom: Atom, depth: int) -> _Line | None:
    shape = atom.aval.shape
    if (value := uniform_value(graph, atom)) is not None:
        return _Line(int(value), (0,) * len(shape))
    if not (eqn := graph.maker(atom)):
        return None
    name, of = eqn.primitive.name, lambda at: _affine(graph, eqn.invars[at], depth)
    if name == "iota":
        axis = eqn.params["dimension"]
        return _Line(0, tuple(int(at == axis and n > 1) for at, n in enumerate(shape)))
    if name in ("add", "sub"):
        left, right = of(0), of(1)
        return left and right and left.plus(right, 1 if name == "add" else -1)
    if name == "broadcast_in_dim":
        return (line := of(0)) and line.spread(eqn)
    if name == "select_n" and (test := graph.maker(eqn.invars[0])) and test.primitive.name == "lt":
        # `where(i < 0, i + n, i)`, with which an index counts from the end.
        line = of(1) if test.invars[0] is eqn.invars[1] else None
        is_idle = line and is_zero(graph, test.invars[1]) and line.bounds(shape)[0] >= 0
        return line if is_idle else None
    return of(0) if name in ("convert_element_type", "pvary") else None
