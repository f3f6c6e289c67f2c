"""The collectives that XLA adds to an equation whose values are sharded."""

import dataclasses
from collections import Counter

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfuse._jax import Atom, AxisName
from jaxfuse.analysis.shardings import Shardings, Spec, rules_of
from jaxfuse.cost.work import flops, flops_of_control
from jaxfuse.ir import Family, bodies, rule_for, size
from jaxfuse.ir.axis_rules import AxisRule, Partial


@dataclasses.dataclass(frozen=True)
class Partition:
    """How the devices share one equation.

    Attributes:
        ways: Among how many the work is divided.
        operands: How each operand must be split for that.
        results: How each result then comes out.
        summed: The axes over which each device has only a share of the results.
    """

    ways: int
    operands: list[Spec]
    results: list[Spec]
    summed: tuple[AxisName, ...]


def whole(eqn: JaxprEqn) -> Partition:
    return Partition(1, [()] * len(eqn.invars), [()] * len(eqn.outvars), ())


def partition(eqn: JaxprEqn, shardings: Shardings) -> Partition | None:
    """Each mesh axis splits the dimension along which it already splits the most data."""
    atoms = (*eqn.invars, *eqn.outvars)
    if not eqn.outvars or not any(shardings[atom] for atom in atoms):
        return None
    rules = rules_of(eqn)
    votes: Counter[tuple[AxisName, int]] = Counter()
    for number, rule in enumerate(rules):
        for atom, dim in zip(atoms, (*rule.operands, *rule.results)):
            if isinstance(dim, int) and (spec := shardings[atom]):
                votes.update({(axis, number): size(atom) for axis in spec[dim]})
    chosen: dict[AxisName, AxisRule] = {}
    for (axis, number), _ in votes.most_common():
        chosen.setdefault(axis, rules[number])
    # Along any other dimension, each device writes into its own part, or picks what that holds.
    if (picks := eqn.primitive.name == "gather") or rule_for(eqn).family is Family.UPDATE:
        for dim, axes in enumerate(shardings[eqn.invars[0] if picks else eqn.outvars[0]]):
            own = AxisRule((dim, *[None] * (len(eqn.invars) - 1)), (Partial.SUM if picks else dim,))
            chosen |= {axis: own for axis in axes if axis not in chosen}

    parts = {axis: (*rule.operands, *rule.results) for axis, rule in chosen.items()}

    def spec_at(position: int, atom: Atom) -> Spec:
        dims = range(len(getattr(atom.aval, "shape", ())))
        return tuple(tuple(axis for axis in parts if parts[axis][position] == dim) for dim in dims)

    specs = [spec_at(position, atom) for position, atom in enumerate(atoms)]
    summed = tuple(axis for axis, rule in chosen.items() if isinstance(rule.results[0], Partial))
    count = len(eqn.invars)
    return Partition(shardings.count([*chosen]), specs[:count], specs[count:], summed)


def device_flops(jaxpr: ClosedJaxpr, shardings: Shardings) -> int:
    """One device's share of `total_flops`."""

    def share(eqn: JaxprEqn) -> int:
        if rule_for(eqn).form:
            return flops_of_control(eqn, [device_flops(body, shardings) for body in bodies(eqn)])
        plan = partition(eqn, shardings) if shardings else None
        return flops(eqn) // (plan.ways if plan else 1)

    return sum(map(share, jaxpr.eqns))


def resharding(have: Spec, want: Spec, shardings: Shardings) -> tuple[int, float]:
    """By how many times a shard grows, and how many times its bytes are sent, to lie as wanted."""
    held, wanted = (
        {a: dim for dim, axes in enumerate(spec) for a in axes} for spec in (have, want)
    )
    gathered = shardings.count([axis for axis in held if axis not in wanted])
    moved = shardings.count([axis for axis in held if wanted.get(axis, held[axis]) != held[axis]])
    return gathered, gathered - 1 + (moved - 1) / moved
