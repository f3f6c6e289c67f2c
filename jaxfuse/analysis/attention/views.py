"""Values whose axes are named after those of the scores, whatever order they lie in."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.ir import Family, Graph, is_inexact, rule_for

# For each axis, its position in the scores, or `FEATURE`. One of length 1 has `None`.
Labels = tuple[int | None, ...]
FEATURE = -1
_LIGHT = Family.ARITHMETIC, Family.TRANSCENDENTAL, Family.RESHAPE, Family.BROADCAST, Family.INDEXING
# Two values that are computed alike are known to be one within so many equations.
_DEEPEST = 16


class View(NamedTuple):
    atom: Atom
    labels: Labels

    @property
    def features(self) -> int:
        return self.atom.aval.shape[self.labels.index(FEATURE)]

    @staticmethod
    def beside(atom: Atom, labels: Labels) -> "View":
        """An operand of an elementwise equation whose result has these labels."""
        return View(
            atom, tuple(label if n > 1 else None for n, label in zip(atom.aval.shape, labels))
        )


def is_usual_float(atom: Atom) -> bool:
    """A real one of 16 bits or more. A cast to any other does more than round."""
    is_real = is_inexact(atom) and jnp.issubdtype(atom.aval.dtype, jnp.floating)
    return is_real and atom.aval.dtype.itemsize > 1


def moved_axes(eqn: JaxprEqn, casts: bool = True) -> list[int | None] | None:
    """If it only moves or `casts` floats: for each long axis of the result, the operand's, if any."""
    name, family = eqn.primitive.name, rule_for(eqn).family
    if len(eqn.outvars) != 1 or len(eqn.invars) != 1 or not _jax.is_plain(eqn):
        return None
    before, after = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    is_cast = name == "convert_element_type" and all(
        map(is_usual_float, (*eqn.invars, *eqn.outvars))
    )
    if family in (Family.IDENTITY, Family.PLACEMENT) or (is_cast and casts):
        sources = dict(enumerate(range(len(after))))
    elif name == "transpose":
        sources = dict(enumerate(eqn.params["permutation"]))
    elif name == "broadcast_in_dim":
        sources = {axis: own for own, axis in enumerate(eqn.params["broadcast_dimensions"])}
    elif name == "squeeze" or (name == "reshape" and not eqn.params["dimensions"]):
        old, new = ([at for at, n in enumerate(shape) if n > 1] for shape in (before, after))
        if [before[at] for at in old] != [after[at] for at in new]:
            return None
        sources = dict(zip(new, old))
    else:
        return None
    found = map(sources.get, range(len(after)))
    return [int(at) if at is not None and before[at] > 1 else None for at in found]


def origin(graph: Graph, view: View, casts: bool = True) -> View:
    """The earliest value that was only moved to give this one."""
    while (eqn := graph.maker(view.atom)) and (axes := moved_axes(eqn, casts)) is not None:
        labels = dict(zip(axes, view.labels))
        view = View(eqn.invars[0], tuple(map(labels.get, range(eqn.invars[0].aval.ndim))))
    return view


class Identities:
    """Tells values that are surely equal. `aliases` maps each input to the first that gets the same."""

    def __init__(self, graph: Graph, aliases: Mapping[Var, Var]) -> None:
        self._graph, self._aliases = graph, aliases
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[tuple[Var, int], int] = {}

    def of(self, view: View) -> tuple[int, Labels]:
        first = origin(self._graph, view)
        return self._number(first.atom, _DEEPEST), first.labels

    def _number(self, atom: Atom, depth: int) -> int:
        if not isinstance(atom, Var):
            value = id(atom.val) if atom.aval.shape else np.asarray(atom.val).tobytes()
            return self._numbers.setdefault((atom.aval.dtype, value), len(self._numbers))
        if (atom, depth) not in self._known:
            recipe: Hashable = self._aliases.get(atom, atom)
            eqn = self._graph.maker(atom)
            if eqn and depth and rule_for(eqn).family in _LIGHT and eqn.primitive.name != "empty":
                operands = tuple(self._number(each, depth - 1) for each in eqn.invars)
                recipe = eqn.primitive, (*eqn.params.items(),), operands, eqn.outvars.index(atom)
            self._known[atom, depth] = self._numbers.setdefault(recipe, len(self._numbers))
        return self._known[atom, depth]
