"""How each value of a program lies on a mesh.

Types say it for explicit axes, and inside a `shard_map` shapes are those of a shard already. For
automatic axes this does roughly what XLA's partitioner does: from the arguments and constraints, a
mesh axis spreads along each dimension that passes through an equation, cheap equations first.
Estimates rest on it, and legality never does.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxfuse import _jax
from jaxfuse._jax import Atom, Axes, AxisName
from jaxfuse.ir import Family, Form, bodies, control, form_of, rule_for, size, variables
from jaxfuse.ir.axis_rules import AxisRule, Partial

# For each dimension of an array, the mesh axes that split it.
Spec = tuple[tuple[AxisName, ...], ...]
# Dimensions of several values that are best split alike.
_Factor = list[tuple[Var, int]]
_FREE, _EXPENSIVE, _CONTRACTED = range(3)


def spec_of(partitions: PartitionSpec, rank: int) -> Spec:
    entries = (each if isinstance(each, tuple) else (each,) for each in partitions.partitions)
    named = [
        tuple(a for a in each if a not in (None, PartitionSpec.UNCONSTRAINED)) for each in entries
    ]
    return (*named, *[()] * (rank - len(named)))


def partitions_of(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in spec))


def without(spec: Spec, axes: Collection[AxisName]) -> Spec:
    return tuple(tuple(axis for axis in own if axis not in axes) for own in spec)


def rules_of(eqn: JaxprEqn) -> list[AxisRule]:
    """The equation's axis rules. One without any is taken to keep the dimensions that all values share."""
    if eqn.outvars and (rules := rule_for(eqn).axes):
        return list(rules(eqn))
    shapes = [_shape(atom) for atom in (*eqn.invars, *eqn.outvars)]
    if not eqn.outvars or len({*filter(None, shapes)}) != 1:
        return []
    parts = [[axis if shape else None for shape in shapes] for axis in range(len(max(shapes)))]
    return [
        AxisRule(tuple(each[: len(eqn.invars)]), tuple(each[len(eqn.invars) :])) for each in parts
    ]


class Shardings:
    """The `Spec` of every value of a jaxpr, at any depth, given the shardings of its inputs."""

    def __init__(self, jaxpr: ClosedJaxpr, inputs: Sequence[Sharding | None], devices: int) -> None:
        self.axis_sizes: dict[AxisName, int] = dict(jax.sharding.get_abstract_mesh().shape)
        self.mesh: Mesh | AbstractMesh | None = None
        self.devices = devices
        self._specs: dict[Var, list[tuple[AxisName, ...]]] = {}
        self._fixed: set[Var] = set()
        self._groups: list[tuple[int, list[_Factor]]] = []
        self._seen: set[Jaxpr] = set()
        # At the edge of a `shard_map`'s body, the axes that its shapes are divided by already.
        self._manual: dict[Var, Axes] = {}
        if devices > 1:
            self._fixed.update(jaxpr.jaxpr.invars)
            for var, sharding in zip(jaxpr.jaxpr.invars, inputs):
                self._state(var, _on_mesh_of(jaxpr, sharding))
            self.extend(jaxpr)

    def extend(self, jaxpr: ClosedJaxpr) -> None:
        """Also covers this jaxpr, which shares variables with one that is covered."""
        if self.devices > 1:
            self._groups = []
            self._read(jaxpr)
            self._spread()

    def __getitem__(self, atom: Atom) -> Spec:
        """Empty for a value that each device holds whole."""
        return tuple(self._specs.get(atom, ())) if isinstance(atom, Var) else ()

    def __bool__(self) -> bool:
        return bool(self._specs)

    @property
    def has_one_mesh(self) -> bool:
        """Whether `mesh` has all the axes that any value is split over."""
        return self.mesh is None or self.axis_sizes.items() <= self.mesh.shape.items()

    def along(self, atom: Atom, axis: int) -> tuple[AxisName, ...]:
        return spec[axis] if (spec := self[atom]) else ()

    def of_part(self, part: ClosedJaxpr, inputs: Sequence[Spec]) -> "Shardings":
        """Those of a piece of the program, whose inputs lie so."""
        if (mesh := self.mesh) is None:
            return Shardings(part, (), 1)
        placed = [NamedSharding(mesh, partitions_of(spec)) for spec in inputs]
        return Shardings(part, placed, self.devices)

    def count(self, axes: Sequence[AxisName]) -> int:
        return math.prod(self.axis_sizes[axis] for axis in axes)

    def shards(self, atom: Atom) -> int:
        return math.prod(map(self.count, self[atom]))

    def _state(self, var: Atom, sharding: Sharding | None) -> None:
        if isinstance(sharding, NamedSharding) and isinstance(var, Var) and _shape(var):
            self._split(var, sharding.spec, sharding.mesh.shape)
            self.mesh = self.mesh or (None if sharding.mesh.empty else sharding.mesh)

    def _split(self, var: Var, partitions: PartitionSpec, mesh: Mapping[AxisName, int]) -> None:
        self.axis_sizes.update(mesh)
        for dim, axes in enumerate(spec_of(partitions, len(_shape(var)))):
            self._extend(var, dim, tuple(axis for axis in axes if mesh[axis] > 1))

    def _extend(self, var: Var, dim: int, axes: tuple[AxisName, ...]) -> bool:
        """Splits a dimension further, if `axes` go on from its own and no other dimension has them."""
        spec = self._specs.get(var) or [()] * len(_shape(var))
        own = spec[dim]
        if len(axes) <= len(own) or axes[: len(own)] != own or _shape(var)[dim] % self.count(axes):
            return False
        if any(axis in used for axis in axes[len(own) :] for used in spec):
            return False
        spec[dim], self._specs[var] = axes, spec
        return True

    def _read(self, jaxpr: ClosedJaxpr) -> None:
        if jaxpr.jaxpr in self._seen:
            return
        self._seen.add(jaxpr.jaxpr)
        for eqn in jaxpr.eqns:
            for var in filter(_shape, eqn.outvars):
                self._state(var, var.aval.sharding)
                if var.aval.sharding.mesh.are_all_axes_explicit:
                    self._fixed.add(var)
            if eqn.primitive.name == "sharding_constraint":
                self._state(eqn.outvars[0], eqn.params["sharding"])
                stated = getattr(eqn.params["sharding"], "spec", PartitionSpec()).partitions
                self._fixed.update(() if PartitionSpec.UNCONSTRAINED in stated else eqn.outvars)
            if form_of(eqn):
                self._groups += [(_FREE, factors) for factors in self._borders(eqn)]
                for body in bodies(eqn):
                    self._read(body)
            elif eqn.primitive.name == "optimization_barrier":
                self._groups += [(_FREE, _alike(*pair)) for pair in zip(eqn.invars, eqn.outvars)]
            else:
                self._groups += _factors(eqn)

    def _borders(self, eqn: JaxprEqn) -> Iterator[list[_Factor]]:
        view = control(eqn)
        if view.form is Form.SHARD_MAP:
            mesh, manual = eqn.params["mesh"].shape, eqn.params["newly_manual_axes"]
            self.axis_sizes.update(mesh)
            for var, partitions in zip(eqn.outvars, eqn.params["out_specs"]):
                self._split(var, partitions, mesh)
            edge = variables((*view.body.jaxpr.invars, *view.body.jaxpr.outvars))
            self._manual.update(dict.fromkeys(edge, manual))
        for body in view.branches:
            inputs, outputs = body.jaxpr.invars, body.jaxpr.outvars
            for at, (outer, own) in enumerate(zip(view.inputs(eqn.invars), inputs)):
                yield _alike(outer, own, view.is_stacked_input(at))
            for at, (outer, made) in enumerate(zip(eqn.outvars, outputs)):
                yield _alike(outer, made, view.is_stacked_result(at))
            for start, end in view.threaded.items():
                yield _alike(inputs[start], outputs[end])

    def _spread(self) -> None:
        touching: dict[Var, list[int]] = defaultdict(list)
        for index, (_, factors) in enumerate(self._groups):
            for var in {var: None for factor in factors for var, _ in factor}:
                touching[var].append(index)
        queued = {index for var in self._specs for index in touching[var]}
        pending = sorted((self._groups[index][0], index) for index in queued)
        while pending:
            queued.remove(index := heapq.heappop(pending)[1])
            for var in self._settle(self._groups[index][1]):
                for other in touching[var]:
                    if other not in queued:
                        queued.add(other)
                        heapq.heappush(pending, (self._groups[other][0], other))

    def _settle(self, factors: list[_Factor]) -> Iterator[Var]:
        """Hands axes on within one equation, from its largest values first. Yields what changed."""
        offers: Counter[tuple[int, tuple[AxisName, ...]]] = Counter()
        for number, factor in enumerate(factors):
            for var, dim in factor:
                if var in self._specs and (axes := self._specs[var][dim]):
                    offers[number, axes] = max(offers[number, axes], size(var))
        for (number, axes), _ in offers.most_common():
            for var, dim in factors[number]:
                usable = tuple(axis for axis in axes if axis not in self._manual.get(var, ()))
                if var not in self._fixed and self._extend(var, dim, usable):
                    yield var


def _shape(atom: Atom) -> tuple[int, ...]:
    return atom.aval.shape if isinstance(atom.aval, _jax.ShapedArray) else ()


def _alike(outer: Atom, inner: Atom, stacked: bool = False) -> list[_Factor]:
    if not isinstance(outer, Var) or not isinstance(inner, Var):
        return []
    return [[(outer, dim + stacked), (inner, dim)] for dim in range(len(_shape(inner)))]


def _factors(eqn: JaxprEqn) -> list[tuple[int, list[_Factor]]]:
    expensive = rule_for(eqn).family in (Family.CONTRACTION, Family.INDEXING, Family.UPDATE)
    tiers: dict[int, list[_Factor]] = defaultdict(list)
    for rule in rules_of(eqn):
        pairs = zip((*eqn.invars, *eqn.outvars), (*rule.operands, *rule.results))
        factor = [(var, dim) for var, dim in pairs if isinstance(var, Var) and isinstance(dim, int)]
        if len(factor) > 1:
            contracted = isinstance(rule.results[0], Partial)
            tiers[_CONTRACTED if contracted else _EXPENSIVE if expensive else _FREE].append(factor)
    if rule_for(eqn).family is Family.UPDATE:
        tiers[_FREE] += _alike(eqn.outvars[0], eqn.invars[0])
    return list(tiers.items())


def _on_mesh_of(jaxpr: ClosedJaxpr, sharding: Sharding | None) -> Sharding | None:
    """Each `pmap` names its axis as it likes. In one call, two meshes of one axis are the same."""
    if not isinstance(sharding, NamedSharding) or len(sharding.mesh.shape) != 1:
        return sharding
    mesh = _first_mesh(jaxpr)
    if (
        not mesh
        or mesh.axis_sizes != sharding.mesh.axis_sizes
        or mesh.axis_names == sharding.mesh.axis_names
    ):
        return sharding
    spec = (axes and mesh.axis_names for axes in spec_of(sharding.spec, len(sharding.spec)))
    return NamedSharding(mesh, partitions_of(tuple(spec)))


@_jax.cache_by_jaxpr
def _first_mesh(jaxpr: ClosedJaxpr) -> Any:
    return next((eqn.params["mesh"] for eqn in jaxpr.eqns if form_of(eqn) is Form.SHARD_MAP), None)
