"""Along which dimensions one equation can be cut into tiles."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, Sharding

from jaxfuse import _jax
from jaxfuse._jax import Aval, AxisName
from jaxfuse.analysis import purity
from jaxfuse.analysis.numbers import keeps_range
from jaxfuse.analysis.shardings import spec_of
from jaxfuse.ir import is_linear, rule_for
from jaxfuse.ir.axis_rules import AxisRule, Partial


def axis_rules_of(eqn: JaxprEqn, indexed: bool = False) -> list[AxisRule]:
    """One rule for each dimension that the equation keeps unmixed, or only reduces.

    With `indexed`, also for those that it counts or indexes along.
    """
    rule = rule_for(eqn)
    if not rule.axes or not purity.may_run_in_each_tile(eqn) or not can_cut(eqn):
        return []
    return [*rule.axes(eqn), *(rule.indexed(eqn) if indexed and rule.indexed else ())]


def can_cut(eqn: JaxprEqn) -> bool:
    """Whether the equation's types let its values be sliced, or cross into a new loop or `cond`."""
    # No slice or constant can stand for a value whose reduction is pending.
    pending = any(map(_jax.defers_reduction, _arrays((*eqn.invars, *eqn.outvars))))
    return not pending and not _has_other_mesh(eqn)


def _has_other_mesh(eqn: JaxprEqn) -> bool:
    """Whether the equation is in or at the edge of `auto_axes` or `explicit_axes`."""
    atoms = (*eqn.invars, *eqn.outvars) if eqn.primitive.name == "reshard" else eqn.outvars
    meshes = [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in _arrays(atoms))]
    return len({mesh.axis_types for mesh in meshes if not mesh.empty}) > 1


def mesh_axes(sharding: Sharding, axis: int) -> tuple[AxisName, ...]:
    """The mesh axes of several devices that an array's axis is split over, as far as they're named."""
    if not isinstance(sharding, NamedSharding):
        return ()
    names = spec_of(sharding.spec, axis + 1)[axis]
    return tuple(name for name in names if sharding.mesh.shape.get(name, 1) > 1)


def _arrays(atoms: Iterable[_jax.Atom]) -> list[Aval]:
    return [atom.aval for atom in atoms if isinstance(atom.aval, _jax.ShapedArray)]


def linear_rule(eqn: JaxprEqn) -> AxisRule | None:
    """The rule of shares of a sum, if the equation commutes with adding them up.

    A narrowing cast doesn't. Shares pass it unrounded, so it must not be one that may overflow.
    """
    if eqn.primitive.name == "convert_element_type":
        atoms = (*eqn.invars, *eqn.outvars)
        linear = all(jnp.issubdtype(atom.aval.dtype, jnp.floating) for atom in atoms)
        linear = linear and keeps_range(eqn)
    else:
        linear = is_linear(eqn)
    shares = AxisRule((Partial.SUM,) * len(eqn.invars), (Partial.SUM,) * len(eqn.outvars))
    return shares if linear else None
