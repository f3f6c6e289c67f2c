"""How often a predicate holds, where the program itself says so."""

from jax.extend.core import JaxprEqn, Var

from jaxfuse._jax import Atom
from jaxfuse.analysis.zeros import Constants, value_of
from jaxfuse.ir import Graph, primitives, variables

_PICKS_ELEMENTS = (
    primitives.IDENTITIES | primitives.RESHAPES | {"broadcast_in_dim", "slice", "unstack"}
)
# The operands with which `random.uniform` leaves its draw between 0 and 1.
_NEUTRAL = {"add": 0, "max": 0, "mul": 1}


def probability(graph: Graph, pred: Var, constants: Constants) -> float | None:
    """The chance that `pred` holds, if it compares a uniform draw with a constant."""
    comparison = _origin(graph, pred, constants)
    if comparison is None or (name := comparison.primitive.name) not in ("lt", "le", "gt", "ge"):
        return None
    draw, bound = comparison.invars
    below = name in ("lt", "le")
    if value_of(draw, constants) is not None:
        draw, bound, below = bound, draw, not below
    threshold = value_of(bound, constants)
    if threshold is None or not _is_uniform(graph, draw, constants):
        return None
    chance = min(max(float(threshold), 0.0), 1.0)
    return chance if below else 1 - chance


def _is_uniform(graph: Graph, atom: Atom, constants: Constants) -> bool:
    """Whether `atom` is random bits, read as a float between 1 and 2, less 1."""
    shift = _origin(graph, atom, constants)
    if shift is None or shift.primitive.name != "sub" or value_of(shift.invars[1], constants) != 1:
        return False
    cast = _origin(graph, shift.invars[0], constants)
    return cast is not None and cast.primitive.name == "bitcast_convert_type"


def _origin(graph: Graph, atom: Atom, constants: Constants) -> JaxprEqn | None:
    """The latest equation that did more to `atom` than pick or keep its elements."""
    while eqn := graph.maker(atom):
        name = eqn.primitive.name
        known = [value for x in eqn.invars if (value := value_of(x, constants)) is not None]
        unknown = [var for var in variables(eqn.invars) if var not in constants]
        keeps = name in _PICKS_ELEMENTS or (name in _NEUTRAL and known == [_NEUTRAL[name]])
        if not keeps or len(unknown) != 1:
            return eqn
        [atom] = unknown
    return None
