"""From the steps of one attention to the arguments of a kernel, and from its result to `jit`'s."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfuse.analysis.attention import Attention, is_rounded
from jaxfuse.analysis.attention.scores import NotAttention
from jaxfuse.analysis.attention.views import View, origin
from jaxfuse.analysis.attention.visibility import HIDING, Affine, Band, Masking, Values, masking_of
from jaxfuse.analysis.numbers import has_short_range
from jaxfuse.ir import is_inexact, rule_for
from jaxfuse.kernels.attention import KernelCall

_NARROW = np.dtype(jnp.bfloat16), np.dtype(np.float16)
# In float32, a term below this leaves no bit of a score.
_SWALLOWING = -4e8 * 2**25


@dataclasses.dataclass(frozen=True)
class Caller:
    """How to call a kernel on the arrays of one attention, in their usual order.

    Attributes:
        factors: By which the queries, keys and values differ from arrays of the kernel's `dtype`.
        roles: What each of the `extras` is: "mul" or "div" for the scores, "add" or "sub" for a bias,
            `True` or `False` for a mask that keeps a key with that value, or "lengths".
        band: One that the kernel can't be told of, and so gets in its mask.
        unseen: What `jit` does for a query that sees no key: "where" or "add" a number.
        is_infinite: Whether that number is, so that such a query gets a NaN.
    """

    call: KernelCall
    dtype: np.dtype
    factors: tuple[float, ...]
    roles: tuple[str | bool, ...]
    band: Band
    unseen: str | None
    is_infinite: bool
    shared: int
    extras: Sequence[View] = dataclasses.field(compare=False)
    kernel_types: Sequence[jax.ShapeDtypeStruct] = dataclasses.field(compare=False)

    @property
    def key(self) -> Hashable:
        return self

    @staticmethod
    def of(attention: Attention, allows_any_type: bool) -> "Caller":
        masking, values = masking_of(attention), Values(attention)
        dtype, factors = _kernel_type(attention, values, allows_any_type)
        scale, cap, extras = _scaling(attention, masking, values)
        if extras and has_short_range(dtype):
            raise NotAttention("a scale that isn't known may overflow the queries", attention.eqn)
        _check_biases(attention, masking, values)
        seen, (rows, keys) = masking.seen, attention.lengths
        for view, wanted in seen.factors:
            lengths = wanted and "lengths" not in dict(extras) and _lengths(attention, view, values)
            extras.append(
                ("lengths", lengths) if lengths else (wanted, origin(attention.graph, view))
            )
        extras += [
            (step.kind, origin(attention.graph, step.operand, casts=False))
            for step in masking.biases
            if step.operand
        ]
        least, most = seen.band
        is_told = rows == keys and least <= 0 <= most
        has_window = is_told and (most < keys - 1 or -keys < least - 1 < -1)
        window = (int(min(most, keys)), int(min(-least, keys))) if has_window else None
        roles, band = tuple(role for role, _ in extras), Band() if is_told else seen.band
        has = {
            "bias": bool(masking.biases),
            "mask": band != Band() or any(type(r) is bool for r in roles),
        }
        names = tuple(name for name, own in (has | {"lengths": "lengths" in roles}).items() if own)
        call = KernelCall(
            "", False, scale * factors[0] * factors[1], cap, is_told and least == 0, window, names
        )
        unseen = _unseen(attention, masking) if {"mask", "lengths"} & {*names} else None
        is_infinite = all(each.no == -math.inf for _, each in masking.masks)
        if cap and (masking.biases or (unseen == "add" and not is_infinite)):
            raise NotAttention("a term is added to scores that are capped", attention.eqn)
        heads = math.prod(attention.shape[axis] for axis in attention.groups)
        types = [
            jax.ShapeDtypeStruct((1, n, count, attention.inputs[name].features), dtype)
            for name, n, count in (("q", rows, heads), ("k", keys, 1), ("v", keys, 1))
        ]
        own, shared = [view for _, view in extras], len(attention.shared)
        return Caller(call, dtype, factors, roles, band, unseen, is_infinite, shared, own, types)

    def attend(self, q: Any, k: Any, v: Any, *extras: Any) -> Any:
        given = lambda *roles: [
            (r, x) for r, x in zip(self.roles, extras) if any(r is e or r == e for e in roles)
        ]
        batch, rows, keys = q.shape[:-2], q.shape[-2], k.shape[-2]
        for role, factor in given("mul", "div"):
            q = q * factor if role == "mul" else q / factor
        narrow = (
            (x if factor == 1 else x / factor).astype(self.dtype)
            for x, factor in zip((q, k, v), self.factors)
        )
        q, k, v = (self._as_kernels_take(x, x.shape[:-2]).swapaxes(1, 2) for x in narrow)
        masks = [x if role else ~x for role, x in given(True, False)]
        if self.band != Band():
            behind = (jnp.arange(rows)[:, None] - jnp.arange(keys)).reshape(
                *[1] * len(batch), rows, keys
            )
            masks.append((behind >= self.band.least) & (behind <= self.band.most))
        bias = [(x if role == "add" else -x).astype(np.float32) for role, x in given("add", "sub")]
        arrays = {}
        if masks:
            arrays["mask"] = self._as_kernels_take(functools.reduce(jnp.logical_and, masks), batch)
        if bias:  # A kernel multiplies it, which must not overflow. The order of its values stays.
            total = functools.reduce(jnp.add, bias)
            arrays["bias"] = self._as_kernels_take(jnp.maximum(total, total / 4 - 1e30), batch)
        for _, lengths in given("lengths"):
            lengths = self._as_kernels_take(jnp.clip(lengths, 0, keys), batch).astype(np.int32)
            arrays["lengths"] = jnp.broadcast_to(lengths.ravel(), len(q))
        wanted = lambda arrays: [arrays[name] for name in self.call.extras]
        some = (
            arrays | {"lengths": jnp.maximum(arrays["lengths"], 1)}
            if "lengths" in arrays
            else arrays
        )
        out = self.call(q, k, v, *wanted(some))
        if self.unseen:
            sees = self.call.seen(rows, keys, *wanted(arrays)).any(-1)[..., None].swapaxes(1, 2)
            other = self._without_keys(q, k, v)
            if self.is_infinite:  # Only in those rows: the gradient multiplies the others' zeros.
                other *= jnp.where(sees, np.float32(1), np.float32(np.nan))
            out = jnp.where(sees, out, other.astype(out.dtype))
        out = out.swapaxes(1, 2).reshape(*batch, rows, -1)
        return out if self.factors[2] == 1 else out.astype(np.float32) * self.factors[2]

    def _as_kernels_take(self, value: Any, batch: Sequence[int]) -> Any:
        """The last shared axis and the groups are the heads. What lacks all of those has one."""
        first = max(self.shared - 1, 0)
        for part in (slice(0, first), slice(first, len(batch))):
            if math.prod(value.shape[part]) > 1:
                shape = [*value.shape]
                shape[part] = batch[part]
                value = jnp.broadcast_to(value, shape)
        return value.reshape(math.prod(value.shape[:first]), -1, *value.shape[-2:])

    def _without_keys(self, q: Any, k: Any, v: Any) -> Any:
        """Equal weights. A term that swallows the scores still lets their gradient through."""
        group = q.shape[2] // v.shape[2]
        mean = v.mean(1, np.float32, keepdims=True)
        out = jnp.repeat(mean, group, 2)
        if self.unseen != "add":
            return out
        centred = lax.stop_gradient(v - mean.astype(v.dtype))
        pairs = jnp.einsum("bshd,bshe->bhde", k, centred, preferred_element_type=np.float32)
        pairs = (pairs * (self.call.scale / k.shape[1])).astype(q.dtype)
        linear = jnp.einsum("bthd,bhde->bthe", q, jnp.repeat(pairs, group, 1))
        return out + _only_its_gradient(linear)


@jax.custom_jvp
def _only_its_gradient(value: Any) -> Any:
    return jnp.zeros_like(value)


_only_its_gradient.defjvp(lambda values, tangents: (jnp.zeros_like(values[0]), tangents[0]))


def _kernel_type(
    attention: Attention, values: Values, allows_any_type: bool
) -> tuple[np.dtype, tuple[float, ...]]:
    """One that loses no bit of an input, nor any that the step keeps of a result. Also the `factors`."""
    inputs, results = attention.inputs, attention.results.values()
    holds = lambda dtype: all(is_rounded(attention.graph, x.atom, dtype) for x in results)
    narrowest = {name: _narrowest(view, values, attention) for name, view in inputs.items()}
    dtype, *others = {own for own, _ in narrowest.values()}
    given = {view.atom.aval.dtype for view in inputs.values()}
    if attention.widest.itemsize <= 4:  # A kernel's softmax is in float32.
        if not others and dtype in _NARROW and holds(dtype):
            return dtype, tuple(narrowest[name][1] for name in "qkv")
        dtype, *others = given
        if allows_any_type and not others and dtype.itemsize <= 4 and holds(dtype):
            return dtype, (1, 1, 1)
    types = *given, *(view.atom.aval.dtype for view in results), attention.widest
    widest = max(types, key=lambda each: each.itemsize)
    raise NotAttention(f"kernels take 16-bit floats, and it is written in {widest}", attention.eqn)


def _narrowest(view: View, values: Values, attention: Attention) -> tuple[np.dtype, float]:
    """The type of an array that was widened and scaled to give this one, and by how much."""
    atom, factor = view.atom, 1.0
    while atom.aval.dtype not in _NARROW and (eqn := attention.graph.maker(atom)):
        if eqn.primitive.name in ("mul", "div"):
            number = values.number(View(eqn.invars[1], (None,) * eqn.invars[1].aval.ndim))
            if not number or not 1e-6 < abs(number) < 1e6:
                break
            factor *= number if eqn.primitive.name == "mul" else 1 / number
        elif not rule_for(eqn).keeps_values or not is_inexact(eqn.invars[0]):
            break
        atom = eqn.invars[0]
    return atom.aval.dtype, factor


def _scaling(
    attention: Attention, masking: Masking, values: Values
) -> tuple[float, float | None, list[tuple[Any, View]]]:
    """The scale and the cap, and the factors that are only known at run time, which the queries get."""
    scale, cap, extras = 1.0, None, list[tuple[Any, View]]()
    for step in (each for each in masking.scaling if each.kind != "cast"):
        view = step.operand and origin(attention.graph, step.operand, casts=False)
        if step.kind == "tanh" and cap is None:
            cap = 1.0
        elif (
            step.kind in ("mul", "div")
            and (number := values.number(view))
            and 0 < number < math.inf
        ):
            number = number if step.kind == "mul" else 1 / number
            scale, cap = scale * number, cap and cap * number
        elif (
            step.kind in ("mul", "div")
            and view
            and cap is None
            and attention.key not in view.labels
        ):
            extras.append((step.kind, view))
        else:
            raise NotAttention("its scores are scaled or capped as no kernel does", attention.eqn)
    return scale, cap, extras


def _check_biases(attention: Attention, masking: Masking, values: Values) -> None:
    """If a bias hides all keys that the masks leave, `jit` weighs the others, and a kernel doesn't."""
    mildest = max([HIDING, *(each.no for _, each in masking.masks)])
    bounds = (values.largest(step.operand.atom) for step in masking.biases if step.operand)
    if masking.masks and not sum(bounds) < -mildest / 10:
        raise NotAttention("a bias may hide all keys that its mask leaves", attention.eqn)


def _lengths(attention: Attention, mask: View, values: Values) -> View | None:
    """If the mask is `key < lengths`, for each sequence."""
    eqn = attention.graph.maker((mask := origin(attention.graph, mask)).atom)
    if not eqn or eqn.primitive.name != "lt" or eqn.invars[0].aval.dtype.kind != "i":
        return None
    at, lengths = (View.beside(atom, mask.labels) for atom in eqn.invars)
    lengths = origin(attention.graph, lengths)
    is_by_sequence = {*lengths.labels} <= {None, *attention.shared[:-1]}
    return lengths if is_by_sequence and values.of(at) == Affine(0, 0, 1) else None


def _unseen(attention: Attention, masking: Masking) -> str:
    step, choice = masking.masks[-1]
    if all(each.no == -math.inf for _, each in masking.masks):
        return "where" if any(each.kind == "where" for each, _ in masking.masks) else "add"
    # Among keys that are all hidden, those that fewer steps hide would win.
    is_plain = len(masking.masks) == 1 and not (masking.biases and step.kind != "where")
    later = itertools.takewhile(lambda each: each is not step, reversed(attention.steps))
    keeps = lambda each: each.kind == "cast" and choice.no >= float(jnp.finfo(each.dtype).min)
    if not is_plain or not all(map(keeps, later)):
        raise NotAttention("several steps mask it, and a query may see no key", attention.eqn)
    if step.kind != "where" and choice.no > _SWALLOWING:
        reason = "a query may see no key, and the mask's term then leaves some of its scores"
        raise NotAttention(reason, attention.eqn)
    return "where" if step.kind == "where" else "add"
