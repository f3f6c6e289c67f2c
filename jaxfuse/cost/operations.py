"""What the estimate works on: operations and values on one device."""

import dataclasses

from jax.extend.core import JaxprEqn, Var

from jaxfuse._jax import Atom
from jaxfuse.ir import Control, Family


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An array on one device. `var` is its name in the outermost jaxpr, if it has one there."""

    nbytes: int
    atom: Atom
    var: Var | None = None
    producer: "Operation | None" = None


@dataclasses.dataclass(eq=False, slots=True)
class Operation:
    """Some of the work of the outermost equation at the position `owner`.

    Attributes:
        sent: The bytes that it sends, if it is a collective.
        view: For a loop or a branch, which XLA compiles apart.
    """

    eqn: JaxprEqn | None
    family: Family
    owner: int
    operands: list[Value]
    results: list[Value]
    flops: float = 0
    sent: float | None = None
    view: Control | None = None


def combine_last(operations: list[Operation], most_bytes: int) -> None:
    """Merges the last collective into one just before it, as XLA does if they are independent."""
    if len(operations) < 2 or not (first := operations[-2]).eqn or first.sent is None:
        return
    last = operations[-1]
    alike = last.eqn and last.eqn.primitive is first.eqn.primitive
    if not alike or any(value.producer is first for value in last.operands):
        return
    if first.sent + (last.sent or 0) <= most_bytes:
        first.operands += last.operands
        first.results += last.results
        first.sent += last.sent or 0
        for value in operations.pop().results:
            value.producer = first


def scatters_into_zeros(operation: Operation) -> bool:
    if not operation.eqn or operation.eqn.primitive.name != "scatter-add" or not operation.operands:
        return False
    base = operation.operands[0].producer
    return (
        operation.family is Family.UPDATE and base is not None and base.family is Family.BROADCAST
    )
