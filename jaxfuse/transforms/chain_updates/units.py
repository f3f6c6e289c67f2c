"""Finding the updates: what lies between the gradients and the outputs that have their shapes."""

import dataclasses

from jax.extend.core import JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse.ir import Graph, connected_groups, is_array, variables


@dataclasses.dataclass(frozen=True)
class Unit:
    """Updates that depend on each other, and so move as one."""

    members: list[int]
    gradients: list[Var]
    results: list[Var]

    def joined_by(self, graph: Graph) -> JaxprEqn:
        """The first equation that reads from more than one gradient."""
        origin: dict[Var, Var] = {var: var for var in self.gradients}
        for eqn in (graph.eqns[index] for index in self.members):
            sources = variables(origin[var] for var in variables(eqn.invars) if var in origin)
            if len(sources) > 1:
                break
            origin.update((var, source) for var in eqn.outvars for source in sources)
        return eqn


def backward_pass(graph: Graph) -> set[int]:
    """The backward pass with all that it waits for."""
    return graph.ancestors(i for i, eqn in enumerate(graph.eqns) if _jax.is_backward(eqn))


def find_units(graph: Graph) -> list[Unit]:
    """The units in the order in which their gradients become ready."""
    backward = [index for index, eqn in enumerate(graph.eqns) if _jax.is_backward(eqn)]
    after = graph.descendants(backward) - graph.ancestors(backward)
    is_gradient = set(backward).__contains__
    shapes = {
        var.aval.shape
        for var in graph.inputs_of(after)
        if is_gradient(graph.producer.get(var, -1)) and is_array(var)
    }
    # A logged norm reads every gradient, but is no update, and must not tie them all together.
    reduces = graph.descendants(
        i
        for i in after
        if any(map(_has_axes, variables(graph.eqns[i].invars)))
        and not any(map(_has_axes, graph.eqns[i].outvars))
    )
    updated = [
        var
        for var in variables(graph.outvars)
        if graph.producer.get(var) in after and is_array(var) and var.aval.shape in shapes
        if var.aval.shape or graph.producer[var] not in reduces
    ]
    updates = sorted(graph.ancestors(graph.producers(updated)) & after)

    def gradients(index: int) -> list[Var]:
        read = variables(graph.eqns[index].invars)
        return [var for var in read if is_gradient(graph.producer.get(var, -1)) and is_array(var)]

    def related(index: int) -> list[int]:
        siblings = [reader for var in gradients(index) for reader in graph.consumers(var)]
        return [*graph.predecessors[index], *siblings]

    units = [
        Unit(
            members,
            variables(var for index in members for var in gradients(index)),
            [var for var in graph.outputs_of(members) if var in graph.returned and is_array(var)],
        )
        for members in connected_groups(updates, related)
    ]
    movable = [
        unit
        for unit in units
        if unit.gradients and not any(_jax.has_side_effects(graph.eqns[i]) for i in unit.members)
    ]
    return sorted(movable, key=lambda unit: max(graph.producers(unit.gradients)))


def _has_axes(var: Var) -> bool:
    return bool(getattr(var.aval, "shape", ()))
