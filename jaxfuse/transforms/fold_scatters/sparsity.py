"""Planning: which updates leave a row as it is if no scatter touches it.

A value *vanishes* if all of its untouched rows hold one number, which is 0 or NaN. A scatter into zeros
does. Scaling keeps that, since 0 times anything is 0 or NaN.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.analysis.numbers import is_finite
from jaxfuse.analysis.zeros import is_nonzero, is_zero, uniform_value, zeros_through
from jaxfuse.ir import Graph, connected_groups, primitives, reachable, rule_for, size, variables
from jaxfuse.transforms.fold_scatters.masks import has_one_entry_a_row, is_plain_scatter

_SUMS = frozenset({"add", "add_any", "sub"})
# `reduce_precision` may round to a format that has no NaN.
_KEEP_NAN = primitives.ELEMENTWISE - {"reduce_precision"}
_EVERY_ROW = "the update changes every row, as momentum and weight decay do"


@dataclasses.dataclass(frozen=True)
class SparseUpdate:
    """Scatters along `axis` of arrays shaped like `table`, and all that reads them.

    Attributes:
        vanishing: The equations whose results vanish, the scatters among them, in order.
        additions: Those that add such a value to another, each with the place of that other.
        sums: Those that add up all elements of one.
        stays_zero: Whether no untouched row can become NaN.
    """

    table: Var
    axis: int
    entries: int
    scatters: Sequence[int]
    vanishing: Sequence[int]
    additions: Mapping[int, int]
    sums: Sequence[int]
    stays_zero: bool


@dataclasses.dataclass(frozen=True)
class Blocker:
    table: Var
    reason: str
    eqn: JaxprEqn


def sparse_updates(graph: Graph) -> Iterator[SparseUpdate | Blocker]:
    axes: dict[Var, int] = {}
    for eqn in graph.eqns:
        if (axis := _vanishes_along(graph, eqn, axes)) is not None:
            axes[eqn.outvars[0]] = axis
    neighbours = lambda var: variables(graph.eqns[graph.producer[var]].invars)
    taken, later = set[int](), graph.descendants(graph.producers(axes))
    for group in connected_groups(axes, neighbours):
        plan = _plan(graph, group, axes[group[0]], later)
        if isinstance(plan, Blocker) or taken.isdisjoint(plan.additions):
            taken.update(() if isinstance(plan, Blocker) else plan.additions)
            yield plan


def _vanishes_along(graph: Graph, eqn: JaxprEqn, axes: Mapping[Var, int]) -> int | None:
    known = [axes[var] for var in variables(eqn.invars) if var in axes]
    vanishes = lambda atom: (isinstance(atom, Var) and atom in axes) or is_zero(graph, atom)
    if is_plain_scatter(eqn) and not has_one_entry_a_row(eqn):
        numbers = eqn.params["dimension_numbers"]
        indexed = numbers.scatter_dims_to_operand_dims
        by_row = len(indexed) == 1 and indexed[0] in numbers.inserted_window_dims
        dense = any(isinstance(atom, Var) and atom in axes for atom in eqn.invars[1:])
        fits = by_row and not dense and vanishes(eqn.invars[0]) and {*known} <= {*indexed}
        is_local = all(map(_is_local_float, (eqn.invars[2], *eqn.outvars)))
        return indexed[0] if fits and is_local else None
    if len({*known}) != 1 or not _jax.is_plain(eqn) or len(eqn.outvars) != 1:
        return None
    shapes = {var.aval.shape for var in variables(eqn.invars) if var in axes}
    if not _is_local_float(eqn.outvars[0]) or shapes != {eqn.outvars[0].aval.shape}:
        return None
    name, zero = eqn.primitive.name, list(map(vanishes, eqn.invars))
    others = [atom for atom, each in zip(eqn.invars, zero) if not each]
    if name in ("max", "min"):
        bounds = [uniform_value(graph, atom) for atom in others]
        holds = all(x is not None and (x <= 0 if name == "max" else x >= 0) for x in bounds)
    else:
        scales = rule_for(eqn).bilinear
        alike = (
            scalar_behind(graph, x) is not None or (scales and is_finite(graph, x)) for x in others
        )
        holds = name in _KEEP_NAN and zeros_through(eqn, zero) is not None and all(alike)
    return known[0] if holds else None


def scalar_behind(graph: Graph, atom: Atom) -> Atom | None:
    """The scalar that the value is a broadcast of."""
    spreads = lambda eqn: eqn.primitive.name == "broadcast_in_dim" and eqn.outvars[0].aval.shape
    return None if (source := graph.origin(atom, spreads)).aval.shape else source


def _is_local_float(atom: Atom) -> bool:
    """Of a type that has NaN and Inf, and that names no mesh axis."""
    aval = atom.aval
    placed = any(aval.sharding.spec.partitions) or _jax.varying_axes(aval)
    return jnp.issubdtype(aval.dtype, jnp.floating) and aval.dtype.itemsize > 1 and not placed


def _plan(graph: Graph, group: Sequence[Var], axis: int, later: set[int]) -> SparseUpdate | Blocker:
    """`later` is all that waits for any value that vanishes."""
    table, inside, members = group[0], set(group), graph.producers(group)
    scatters = [index for index in members if graph.eqns[index].primitive.name == "scatter-add"]
    if not graph.returned.isdisjoint(group):
        return Blocker(table, "the gradient itself is returned", graph.eqns[scatters[0]])
    additions, sums = {}, []
    for index in sorted({i for var in group for i in graph.consumers(var)} - {*members}):
        eqn = graph.eqns[index]
        others = _outside(eqn, inside)
        if eqn.primitive.name == "reduce_sum" and not eqn.outvars[0].aval.shape:
            sums.append(index)
        elif eqn.primitive.name not in _SUMS or not _jax.is_plain(eqn) or len(others) != 1:
            return Blocker(table, f"{eqn.primitive.name} needs the rows that it doesn't touch", eqn)
        elif not _is_local_float(eqn.outvars[0]):
            return Blocker(table, "what it is added to is sharded", eqn)
        elif _changes_every_row(graph, eqn, others[0], table):
            return Blocker(table, _EVERY_ROW, eqn)
        else:
            additions[index] = others[0]
    indices = [graph.eqns[index].invars[1] for index in scatters]
    if scatters[1:] and not later.isdisjoint(graph.producers(indices)):
        return Blocker(
            table, "the indices of one scatter depend on another", graph.eqns[scatters[-1]]
        )
    stays_zero = all(_makes_no_nan(graph, graph.eqns[index], inside) for index in members)
    return SparseUpdate(
        table, axis, sum(map(size, indices)), scatters, members, additions, sums, stays_zero
    )


def _changes_every_row(graph: Graph, eqn: JaxprEqn, place: int, table: Var) -> bool:
    """Whether the other term is no state or gradient, but what elementwise work makes of a state."""
    term = eqn.invars[place]
    if term.aval.shape != table.aval.shape or (eqn.primitive.name == "sub" and place):
        return True

    def tables_behind(var: Var) -> list[Var]:
        maker = graph.maker(var)
        read = maker.invars if maker and maker.primitive.name in primitives.ELEMENTWISE else ()
        return [each for each in variables(read) if each.aval.shape == table.aval.shape]

    sources = reachable(variables([term]), tables_behind)
    return any(var is not term and var not in graph.producer for var in sources)


def _outside(eqn: JaxprEqn, inside: set[Var]) -> list[int]:
    return [at for at, x in enumerate(eqn.invars) if not isinstance(x, Var) or x not in inside]


def _makes_no_nan(graph: Graph, eqn: JaxprEqn, inside: set[Var]) -> bool:
    others = [eqn.invars[at] for at in _outside(eqn, inside)]
    if (rule := rule_for(eqn)).divides:
        return all(is_nonzero(graph, atom) for atom in others)
    return not rule.bilinear or all(is_finite(graph, atom) for atom in others)
