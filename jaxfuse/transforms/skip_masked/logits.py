"""One block of an attention's logits. Its masks and biases are made for that block alone."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfuse import _jax
from jaxfuse.analysis.attention import Attention
from jaxfuse.analysis.attention.views import View, origin
from jaxfuse.analysis.attention.visibility import HIDING, Masking
from jaxfuse.analysis.zeros import uniform_value
from jaxfuse.ir import is_inexact, primitives, rule_for

_DEEPEST = 24
# A key whose logit is lowered by less than this outweighs all that are hidden.
_SEEN = HIDING / 10
_ARITHMETIC: dict[str, Any] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
}


class Block(NamedTuple):
    """So many `rows` and `keys`, from these on. Arrays hold either on their last axis but one."""

    row: Any
    key: Any
    rows: int
    keys: int

    def of_rows(self, value: Any) -> Any:
        return _cut(value, self.row, self.rows, -2)

    def of_keys(self, value: Any) -> Any:
        return _cut(value, self.key, self.keys, -2)

    def with_rows(self, whole: Any, part: Any) -> Any:
        return lax.dynamic_update_slice_in_dim(
            whole, part, self.row, -2, allow_negative_indices=False
        )

    def with_keys(self, whole: Any, part: Any) -> Any:
        return lax.dynamic_update_slice_in_dim(
            whole, part, self.key, -2, allow_negative_indices=False
        )


def _cut(value: Any, start: Any, length: int, axis: int) -> Any:
    if value.shape[axis] in (1, length):
        return value
    return lax.dynamic_slice_in_dim(
        value, start, length, value.ndim + axis, allow_negative_indices=False
    )


_Maker = Callable[[Block, Sequence[Any]], Any]


class Logits:
    """`sources` are what it needs of the step, each in the usual order of the scores' axes."""

    def __init__(self, attention: Attention, masking: Masking) -> None:
        self._attention, self._masking = attention, masking
        self.sources: list[View] = []
        self._makers = {
            id(view): self._maker(view, False, _DEEPEST)
            for step in attention.steps
            for view in filter(None, (step.operand, step.fill))
        }

    def of(self, scores: Any, block: Block, sources: Sequence[Any]) -> Any:
        made = lambda view: self._makers[id(view)](block, sources)
        scores = scores.astype(self._attention.eqn.outvars[0].aval.dtype)
        for step in self._attention.steps:
            scores = scores.astype(step.dtype)
            if step.kind == "tanh":
                scores = jnp.tanh(scores)
            elif step.kind == "where":
                scores = jnp.where(
                    made(step.operand), *(scores, made(step.fill))[:: 1 if step.keeps else -1]
                )
            elif step.kind != "cast":
                scores = _ARITHMETIC[step.kind](scores, made(step.operand))
        return scores

    def visible(self, block: Block, sources: Sequence[Any]) -> tuple[Any, Any]:
        """Where a key may count, and where it surely outweighs those that can't."""
        kept, lowered = jnp.ones((1,) * len(self._attention.order("scores")), bool), np.float32(0)
        steps = self._attention.steps[len(self._masking.scaling) :]
        # In float16 a mask's value is milder.
        seen = max(_SEEN, *(float(jnp.finfo(step.dtype).min) / 8 for step in steps))
        for step in (each for each in steps if each.operand):
            value = self._makers[id(step.operand)](block, sources)
            if step.kind == "where":
                kept &= value == step.keeps
            else:
                lowered = _ARITHMETIC[step.kind](lowered, value.astype(np.float32))
        return kept & ~(lowered <= HIDING), kept & (lowered > seen)

    def _maker(self, view: View, is_compared: bool, depth: int) -> _Maker:
        """What a comparison reads must have the same bits each time, so arithmetic isn't redone there."""
        attention, rank = self._attention, len(self._attention.order("scores"))
        atom, labels = view = origin(attention.graph, view, casts=False)
        if (number := uniform_value(attention.graph, atom)) is not None:
            return lambda block, sources: jnp.full((1,) * rank, number, atom.aval.dtype)
        eqn = attention.graph.maker(atom)
        if eqn and depth and {attention.query, attention.key} <= {*labels} and _jax.is_plain(eqn):
            along = labels[eqn.params["dimension"]] if eqn.primitive.name == "iota" else None
            if along in (attention.query, attention.key):
                return functools.partial(
                    _positions, along == attention.query, rank, atom.aval.dtype
                )
            is_exact = (
                rule_for(eqn).keeps_values
                or eqn.primitive.name == "select_n"
                or not is_inexact(atom)
            )
            if eqn.primitive.name in primitives.ELEMENTWISE and (is_exact or not is_compared):
                compared = is_compared or not is_inexact(atom)
                operands = [
                    self._maker(View.beside(x, labels), compared, depth - 1) for x in eqn.invars
                ]
                return functools.partial(_elementwise, eqn, operands)
        self.sources.append(view)
        return functools.partial(_source, len(self.sources) - 1)


def _source(number: int, block: Block, sources: Sequence[Any]) -> Any:
    return _cut(block.of_rows(sources[number]), block.key, block.keys, -1)


def _positions(is_rows: bool, rank: int, dtype: Any, block: Block, sources: Sequence[Any]) -> Any:
    start, shape = (block.row, (block.rows, 1)) if is_rows else (block.key, (1, block.keys))
    steps = jnp.arange(max(shape), dtype=np.int32).reshape(*[1] * (rank - 2), *shape)
    return (start + steps).astype(dtype)


def _elementwise(eqn: Any, operands: Sequence[_Maker], block: Block, sources: Sequence[Any]) -> Any:
    values = jnp.broadcast_arrays(*(each(block, sources) for each in operands))
    return _jax.bind(
        eqn, values, **dict.fromkeys(eqn.params.keys() & {"sharding", "out_sharding"})
    )[0]
