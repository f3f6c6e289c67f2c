"""The scalar bools that choose between values, through a select or a multiplication."""

import dataclasses

from jax.extend.core import JaxprEqn, Var

from jaxfuse._jax import Atom
from jaxfuse.analysis.twins import first_twins
from jaxfuse.ir import Graph, is_array, primitives, size, variables

# What may lie between a bool and its use, as in `(1 - flag) / rate`, and how much of it.
_SPREADING = (
    primitives.IDENTITIES
    | primitives.RESHAPES
    | {"broadcast_in_dim", "convert_element_type", "not", "neg", "add", "sub", "mul", "div"}
)
_MAX_SPREADING_STEPS = 12

_REPEATABLE = (
    primitives.ELEMENTWISE
    | primitives.RESHAPES
    | primitives.REDUCTIONS
    | {"broadcast_in_dim", "dynamic_slice", "slice"}
)


@dataclasses.dataclass(frozen=True)
class Predicate:
    """`copies` are equal bools of one element. `gates` are the equations that choose by them."""

    copies: tuple[Var, ...]
    gates: tuple[int, ...]


def find_predicates(graph: Graph) -> list[Predicate]:
    """The predicates, outermost first: of two nested selects, the outer one comes later."""
    gated: list[tuple[int, Var]] = []
    for index, eqn in enumerate(graph.eqns):
        if eqn.primitive.name in ("select_n", "mul"):
            choosers = eqn.invars if eqn.primitive.name == "mul" else eqn.invars[:1]
            gated += [(index, root) for atom in choosers if (root := _root(graph, atom))]
    if not gated:
        return []
    first_copy = first_twins(graph, _is_scalar_work)
    grouped: dict[Var, list[tuple[int, Var]]] = {}
    for index, root in gated:
        grouped.setdefault(first_copy.get(root, root), []).append((index, root))
    predicates = []
    for uses in grouped.values():
        copies = variables(root for _, root in uses)
        copies.sort(key=lambda var: graph.producer.get(var, -1))
        predicates.append(Predicate(tuple(copies), tuple(index for index, _ in uses)))
    return predicates[::-1]


def _root(graph: Graph, atom: Atom) -> Var | None:
    """The earliest bool of one element that decides every element of `atom`."""
    root = None
    for _ in range(_MAX_SPREADING_STEPS):
        if not isinstance(atom, Var):
            break
        if is_array(atom) and atom.aval.dtype == bool and size(atom) == 1:
            root = atom
        eqn = graph.maker(atom)
        operands = variables(eqn.invars) if eqn and eqn.primitive.name in _SPREADING else []
        if len(operands) != 1:
            break
        [atom] = operands
    return root


def _is_scalar_work(eqn: JaxprEqn) -> bool:
    """An optimizer computes its predicate again for every leaf."""
    return eqn.primitive.name in _REPEATABLE and size(eqn.outvars[0]) == 1
