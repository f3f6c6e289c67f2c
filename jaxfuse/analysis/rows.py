"""Following the rows of a mask, which may lie on several axes, through one equation."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxfuse._jax import Atom
from jaxfuse.analysis.axes import AxisWalk, shifted
from jaxfuse.analysis.dimensions import axis_rules_of
from jaxfuse.ir import bodies, control, primitives
from jaxfuse.ir.axis_rules import AxisRule, Part, Partial


class Rows(NamedTuple):
    """Where a value holds the rows, such as the tokens on its batch and sequence axes.

    Attributes:
        axes: What it holds of each axis, the major one first.
        group: The same for one more axis, along which the weights may differ, as experts' do.
        groups: The length of that axis, or 0 if there is none.
    """

    axes: tuple[Part, ...]
    lengths: tuple[int, ...]
    group: Part = None
    groups: int = 0

    @staticmethod
    def of(atom: Atom, axes: Sequence[int], group: int | None = None) -> "Rows":
        shape, own = atom.aval.shape, tuple(axis for axis in axes if axis != group)
        return Rows(own, tuple(shape[a] for a in own), group, 0 if group is None else shape[group])

    @property
    def total(self) -> int:
        return math.prod(self.lengths) * (self.groups or 1)

    @property
    def held(self) -> list[int]:
        return [part for part in (self.group, *self.axes) if isinstance(part, int)]

    def all_in(self, atom: Atom) -> bool:
        """Whether each entry of the value belongs to one row of one group."""
        lengths = [*[self.groups] * bool(self.groups), *self.lengths]
        return [atom.aval.shape[axis] for axis in self.held] == lengths


@dataclasses.dataclass(frozen=True)
class RowRule:
    """`parts` are of the operands and then the results.

    Attributes:
        tile: How to run it on any rows of one group, which then lie on the last of their axes.
            `None` if it keeps the rows apart, but can't be run so.
    """

    parts: tuple[Rows, ...]
    tile: AxisRule | None


def row_rule(eqn: JaxprEqn, position: int, rows: Rows) -> RowRule | None:
    """The rule in which the operand or result at `position` holds all of the `rows`."""
    if not (rule := _rule_with(eqn, position, rows)):
        return None
    # A literal may be an array. It is no input of a loop, so nothing would gather its rows.
    is_written = any(own.held and not isinstance(x, Var) for x, own in zip(eqn.invars, rule.parts))
    return RowRule(rule.parts, None) if is_written else rule


def _rule_with(eqn: JaxprEqn, position: int, rows: Rows) -> RowRule | None:
    found = [rule_along(eqn, position, axis) for axis in rows.held]
    rules = [rule for rule in found if rule]
    grouped, along = rules[: bool(rows.groups)], rules[bool(rows.groups) :]
    if rows.groups and not found[0]:
        return None
    if len(rules) < len(found):
        return _merging(eqn, position, rows, grouped)
    groups = _parts(grouped[0]) if grouped else [None] * len(_parts(along[0]))
    parts = [
        rows._replace(axes=axes, group=group)
        for axes, group in zip(zip(*map(_parts, along)), groups)
    ]
    if eqn.primitive.name in primitives.ELEMENTWISE:  # What has some of the axes is broadcast.
        parts = [p._replace(axes=parts[-1].axes) if {*p.axes} != {None} else p for p in parts]
        return RowRule(tuple(parts), AxisRule(*_last(eqn, parts)))
    tile = _joined(eqn, along, grouped)
    adds_to_operand = tile and not tile.inner and Partial.SUM in tile.operands
    return RowRule(tuple(parts), None if adds_to_operand else tile)


def rule_along(eqn: JaxprEqn, position: int, axis: int) -> AxisRule | None:
    """One in which every value has the axis at the same length, and none counts along it."""
    length = (*eqn.invars, *eqn.outvars)[position].aval.shape[axis]
    rule = AxisWalk(length, indexed=bool(bodies(eqn))).rule_at(eqn, position, axis)
    return rule if rule and _has_one_length(eqn, rule) else None


def _has_one_length(eqn: JaxprEqn, rule: AxisRule) -> bool:
    """Whether no value has more merged in behind each row."""
    held = zip((*eqn.invars, *eqn.outvars), _parts(rule))
    return len({x.aval.shape[at] for x, at in held if type(at) is int}) <= 1


def _parts(rule: AxisRule) -> tuple[Part, ...]:
    return *rule.operands, *rule.results


def _last(eqn: JaxprEqn, parts: Sequence[Rows]) -> tuple[tuple[Part, ...], tuple[Part, ...]]:
    last = tuple(each.axes[-1] for each in parts)
    return last[: len(eqn.invars)], last[len(eqn.invars) :]


def _merging(eqn: JaxprEqn, position: int, rows: Rows, grouped: list[AxisRule]) -> RowRule | None:
    """A reshape between one run of axes and another that has as many entries."""
    if eqn.primitive.name != "reshape" or eqn.params["dimensions"] or not axis_rules_of(eqn):
        return None
    atoms, axes = (*eqn.invars, *eqn.outvars), rows.held[bool(rows.groups) :]
    own, other = atoms[position].aval.shape, atoms[1 - position].aval.shape
    start, stop = math.prod(own[: axes[0]]), math.prod(own[: axes[-1] + 1])

    def between(shape: Sequence[int]) -> list[int]:
        offsets = ((axis, n, math.prod(shape[:axis])) for axis, n in enumerate(shape) if n > 1)
        return [axis for axis, n, offset in offsets if start <= offset and offset * n <= stop]

    group = _parts(grouped[0])[1 - position] if grouped else None
    new = Rows.of(atoms[1 - position], between(other), group)  # type: ignore[arg-type]
    if between(own) != axes or new.total != rows.total:
        return None
    parts = (new, rows) if position else (rows, new)
    beside = (*grouped, *(AxisRule((None,), (axis,)) for axis in parts[1].axes[:-1]))
    return RowRule(parts, AxisRule(*_last(eqn, parts), beside=beside))


def _joined(
    eqn: JaxprEqn, along: Sequence[AxisRule], grouped: Sequence[AxisRule]
) -> AxisRule | None:
    """The last rule, with the others beside it. Each value must hold all of the axes, or none."""
    kinds = {tuple(type(p) is int or p for p in _parts(rule)) for rule in along}
    every = [*along, *grouped]
    if (
        eqn.primitive.name == "pallas_call" and len(every) > 1
    ):  # Its grid is cut along one axis only.
        return None
    if len(kinds) > 1 or any(rule.positional or _cuts_inside(eqn, rule) for rule in every):
        return None
    if not all(_has_one_length(eqn, rule) for rule in every):  # In a body, as a reshape may.
        return None
    inner: list[dict[int, AxisRule]] = []
    for number, body in enumerate(bodies(eqn)):
        inner.append({})
        for index in sorted({index for rule in every for index in rule.inner[number]}):
            own = [
                [*filter(None, (r.inner[number].get(index) for r in rs))] for rs in (along, grouped)
            ]
            if len(own[0]) not in (0, len(along)) or not (rule := _joined(body.eqns[index], *own)):
                return None
            inner[-1][index] = rule
    whole = AxisRule((None,) * len(eqn.invars), (None,) * len(eqn.outvars))
    last = along[-1] if along else whole
    return AxisRule(last.operands, last.results, tuple(inner), beside=(*grouped, *along[:-1]))


def _cuts_inside(eqn: JaxprEqn, rule: AxisRule) -> bool:
    """Whether a body makes a whole value and takes a tile of it, which needs the tile's place."""
    for body, rules in zip(bodies(eqn), rule.inner):
        view = control(eqn)
        given = (
            shifted(p, -view.is_stacked_input(at))
            for at, p in enumerate(view.inputs(rule.operands))
        )
        wanted = (shifted(p, -view.is_stacked_result(at)) for at, p in enumerate(rule.results))
        held, read = dict(zip(body.jaxpr.invars, given)), [*zip(body.jaxpr.outvars, wanted)]
        for index, own in rules.items():
            held.update(zip(body.eqns[index].outvars, own.results))
            read += zip(body.eqns[index].invars, own.operands)
        if any(type(p) is int and (not isinstance(x, Var) or held.get(x) != p) for x, p in read):
            return True
    return False
