"""Proving that a value is the same on all the devices, or rows of a `vmap`, that may wait for it.

A branch that only some devices take must not communicate with the others. Types don't tell enough:
an unchecked `shard_map` drops varying axes, a `vmap` axis never has any, and XLA adds collectives of
its own over automatic axes. So this follows the data flow, and believes a type only where it warns.
"""

import functools
import operator
from collections.abc import Iterable, Sequence

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var
from jax.sharding import PartitionSpec

from jaxfuse import _jax
from jaxfuse._jax import Atom, Aval, Axes, AxisName
from jaxfuse.analysis import purity
from jaxfuse.ir import Control, Form, Kind, bodies, control, form_of, primitives, walk


def may_differ_over(aval: Aval) -> Axes:
    """For a value from outside: those of the axes that are bound here over which it may differ."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    # Of several axes, one may be that of an unchecked `shard_map` further out.
    proved = manual if _jax.checks_varying_axes() and len(manual) == 1 else ()
    return _jax.bound_axes().difference(proved) | _typed(aval)


def awaited_axes(collectives: Iterable[JaxprEqn], among: Axes) -> Axes:
    """Those axes of `among` along which work that holds these collectives may wait for others."""
    mesh = jax.sharding.get_abstract_mesh()
    of_vmaps = _jax.bound_axes().difference(mesh.manual_axes)
    automatic = (length for axis, length in mesh.shape.items() if axis not in mesh.manual_axes)
    whole_mesh = not mesh.manual_axes or any(length > 1 for length in automatic)
    named: set[AxisName] = set()
    for eqn in collectives:
        named.update(axes := purity.axes_of(eqn))
        whole_mesh |= eqn.primitive.name not in primitives.GROUPWISE and not of_vmaps >= {*axes}
    return frozenset(a for a in among if a in named or (whole_mesh and a not in of_vmaps))


class Uniformity:
    """The axes over which each value of a program may differ, at any depth.

    Args:
        program: Made in the context that it was traced in.
        trusting: Whether to believe that what an unchecked `shard_map` gets whole is the same on
            all devices. An earlier one may have returned it unreduced, and nothing checked that.
    """

    def __init__(self, program: ClosedJaxpr, trusting: bool = False) -> None:
        self._trusting = trusting
        self._differing: dict[Var, Axes] = {}
        self._may_differ = bool(_jax.bound_axes()) or any(
            form_of(eqn) is Form.SHARD_MAP for eqn, _ in walk(program)
        )
        inputs = program.jaxpr.invars
        self._grow(inputs, (may_differ_over(var.aval) for var in inputs))
        self.read(program)

    def read(self, jaxpr: ClosedJaxpr) -> None:
        """Takes in a rewrite of the program, or of a body. Inputs that are new may differ anywhere."""
        if self._may_differ:
            bound = _jax.bound_axes()
            self._follow(jaxpr, [self._differing.get(v, bound) for v in jaxpr.jaxpr.invars], bound)

    def of(self, atom: Atom, jaxpr: ClosedJaxpr) -> Axes:
        """`jaxpr` is the body that holds `atom`."""
        if isinstance(atom, Var) and atom not in self._differing:
            self.read(jaxpr)
        return self._axes([atom])[0]

    def _axes(self, atoms: Sequence[Atom]) -> list[Axes]:
        none: Axes = frozenset()
        return [self._differing.get(x, none) if isinstance(x, Var) else none for x in atoms]

    def _grow(self, values: Sequence[Var], axes: Iterable[Axes]) -> None:
        """A body may have several callers and trips, so a value keeps all that it was given."""
        for var, old, new in zip(values, self._axes(values), axes, strict=True):
            self._differing[var] = old | new | _typed(var.aval)

    def _follow(self, jaxpr: ClosedJaxpr, inputs: Sequence[Axes], bound: Axes) -> list[Axes]:
        self._grow(jaxpr.jaxpr.invars, inputs)
        for eqn in jaxpr.eqns:
            self._grow(eqn.outvars, self._through(eqn, self._axes(eqn.invars), bound))
        return self._axes(jaxpr.jaxpr.outvars)

    def _through(self, eqn: JaxprEqn, operands: list[Axes], bound: Axes) -> list[Axes]:
        name, form = eqn.primitive.name, form_of(eqn)
        if form is Form.SHARD_MAP:
            return self._through_shard_map(eqn, operands, bound)
        if form:
            return self._through_control(control(eqn), operands, bound)
        axes = frozenset[AxisName]().union(*operands)
        if name in primitives.EQUALIZERS and eqn.params.get("axis_index_groups") is None:
            axes = axes.difference(purity.axes_of(eqn))
        elif name == "axis_index" or purity.kind(eqn) is Kind.COLLECTIVE:
            axes = axes.union(purity.axes_of(eqn))
        elif bound and (eqn.effects or not purity.is_pure_and_local(eqn)):
            axes |= bound
        return [axes] * len(eqn.outvars)

    def _through_control(self, view: Control, operands: list[Axes], bound: Axes) -> list[Axes]:
        through = functools.partial(self._follow, bound=bound)
        results = view.follow(operands, through, operator.or_)
        # Where the number of trips differs, so may all that the body sees.
        if view.test and (trips := self._axes(view.test.jaxpr.outvars)[0]):
            return view.follow([axes | trips for axes in operands], through, operator.or_)
        return results

    def _through_shard_map(self, eqn: JaxprEqn, operands: list[Axes], bound: Axes) -> list[Axes]:
        params = eqn.params
        own = frozenset(params["newly_manual_axes"])
        unproved = frozenset() if params["check_vma"] or self._trusting else own
        inputs = [
            a | unproved | _named(spec) & own for a, spec in zip(operands, params["in_specs"])
        ]
        results = self._follow(bodies(eqn)[0], inputs, bound | own)
        return [axes - (_named(spec) & own) for axes, spec in zip(results, params["out_specs"])]


def _typed(aval: Aval) -> Axes:
    return _jax.varying_axes(aval) if isinstance(aval, _jax.ShapedArray) else frozenset()


def _named(spec: PartitionSpec) -> Axes:
    entries = (entry if isinstance(entry, tuple) else (entry,) for entry in spec.partitions)
    return frozenset(axis for entry in entries for axis in entry) | spec.unreduced
