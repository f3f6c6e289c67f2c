"""The gradient was taken inside the fused function: mask the products."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.analysis.zeros import Zeros, find_constants, value_of, zeros_through
from jaxfuse.ir import Graph, primitives, rule_for
from jaxfuse.transforms.safe_where.masks import is_where, narrowed, spread
from jaxfuse.transforms.splicing import Edit

_REARRANGES = primitives.RESHAPES | {"broadcast_in_dim", "reduce_sum"}
# A mask can follow its cotangent through these.
_FOLLOWED = (primitives.ELEMENTWISE | _REARRANGES) - {"select_n"}


@dataclasses.dataclass(frozen=True)
class Cotangents:
    """Where the zeros that a `where` sends backwards go.

    Attributes:
        masked: For each backward equation whose result a `where` zeroes in part, the positions of
            the operands that carry the cotangent.
        products: Those among them that may turn the zeros into NaNs.
    """

    masked: Mapping[int, tuple[int, ...]]
    products: tuple[int, ...]


def follow_cotangents(graph: Graph, backward: Sequence[bool]) -> Cotangents:
    constants = find_constants(graph.jaxpr, {})
    masked: dict[int, tuple[int, ...]] = {}
    products = []
    for index, eqn in enumerate(graph.eqns):
        if not backward[index]:
            continue
        carriers = tuple(i for i, x in enumerate(eqn.invars) if graph.producer_of(x) in masked)
        if is_where(eqn):
            cases = tuple(i for i in (1, 2) if value_of(eqn.invars[i], constants) != 0)
            if len(cases) == 1:
                masked[index] = cases
        elif not carriers or eqn.primitive.name not in _FOLLOWED:
            continue
        elif (
            zeros_through(eqn, [at == carriers[0] for at in range(len(eqn.invars))]) is Zeros.OR_NAN
        ):
            masked[index] = carriers[:1]
            factor = value_of(eqn.invars[1 - carriers[0]], constants)
            if factor is None or factor == 0 or not np.isfinite(factor):
                products.append(index)
        elif rule_for(eqn).linear and len(carriers) == len(eqn.invars):
            masked[index] = carriers
    return Cotangents(masked, tuple(products))


def mask_products(edit: Edit, planned: Cotangents) -> None:
    graph, products = edit.graph, set(planned.products)
    picked: dict[int | None, Atom] = {}  # Where each cotangent may be other than zero.
    for index, carriers in planned.masked.items():
        eqn = graph.eqns[index]
        sources = [graph.producer_of(eqn.invars[position]) for position in carriers]
        masks = [picked[source] for source in sources if source in picked]
        if is_where(eqn):
            narrow = partial(narrowed, carriers[0] == 2)
            masks = edit.emit(narrow, [eqn.invars[0], *masks], index)
        elif eqn.primitive.name in _REARRANGES:
            masks = edit.emit(partial(_rearranged, eqn), masks, index)
        elif masks[0] is not masks[-1]:
            masks = edit.emit(lambda first, second: [first | second], masks, index)
        picked[index] = masks[0]
        if index in products:
            edit.replace([index], partial(_masked, eqn), [masks[0], *eqn.invars], eqn.outvars)


def _rearranged(eqn: JaxprEqn, mask: Any) -> list[Any]:
    mask = spread(mask, eqn.invars[0].aval)
    if eqn.primitive.name == "reduce_sum":
        return [mask.any(eqn.params["axes"])]
    return _jax.bind(eqn, [mask])


def _masked(eqn: JaxprEqn, mask: Any, *operands: Any) -> list[Any]:
    with _jax.context_of(eqn):
        [product] = _jax.bind(eqn, operands)
        return [jnp.where(mask, product, 0)]
