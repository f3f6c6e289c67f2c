"""Abstract values: their types, and the axes that they vary over."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import jax
from jax._src import config, core, literals
from jax.extend.core import Literal, Var, mapped_aval
from jax.interpreters.ad import Zero, zeros_like_aval
from jax.sharding import Sharding

Atom: TypeAlias = Var | Literal
Aval: TypeAlias = core.AbstractValue
ShapedArray = jax.core.ShapedArray
# The name of a mesh's axis, or of a `vmap`'s.
AxisName: TypeAlias = Hashable
Axes: TypeAlias = frozenset[AxisName]
physical_aval = core.physical_aval


def same_type(first: Aval, second: Aval) -> bool:
    """Whether two abstract values are equal but for their weak types."""
    return core.typematch(first, second)


def off_mesh(constant: Any) -> Any:
    """A constant's type names the mesh that it was traced under, which a `shard_map` changes."""
    if not isinstance(constant, literals.TypedNdArray):
        return constant
    aval = ShapedArray(constant.shape, constant.dtype, weak_type=constant.weak_type)
    return literals.TypedNdArray(constant.val, aval)


def varying_axes(aval: Aval) -> Axes:
    """The `shard_map` axes over which a value's type says that it varies."""
    return frozenset(aval.mat.varying)


def checks_varying_axes() -> bool:
    """Whether the innermost `shard_map` around the caller has `check_vma=True`."""
    return config._check_vma.value


def bound_axes() -> Axes:
    """The axes that a collective can name here: those of `shard_map`s and of named `vmap`s."""
    names = frozenset(core.get_axis_env().axis_sizes) - {core.no_axis_name}
    return names.union(jax.sharding.get_abstract_mesh().manual_axes)


def has_tangent(aval: Aval) -> bool:
    """Floats have one, and so have integers of a quantized type."""
    return isinstance(aval, ShapedArray) and aval.to_tangent_aval().dtype != jax.dtypes.float0


def zero_cotangent(value: Any) -> Any:
    return zeros_like_aval(jax.typeof(value).to_ct_aval())


def with_tangents(
    values: Sequence[Any], moves: Sequence[bool], absent: Any = Zero
) -> tuple[list[Any], list[Any]]:
    """The results of a `jvp_jaxpr`, as a rule returns them.

    Zeros stay symbolic: a real zero times an infinite slope would be a NaN.
    """
    results, moving = list(values[: len(moves)]), iter(values[len(moves) :])
    none = (absent(jax.typeof(result).to_tangent_aval()) for result in results)
    return results, [next(moving) if each else zero for each, zero in zip(moves, none)]


def generator_of(key_aval: Aval) -> str:
    return key_aval.dtype._impl.name


def row_type(aval: Aval, axis: Any) -> Aval:
    """The type of one row of a value whose first dimension the `vmap` of this `axis` maps."""
    row = mapped_aval(axis.size, 0, aval)
    varying = row.mat.varying - {*(axis.spmd_name or ())}
    return row.update(manual_axis_type=row.mat.update(varying=varying))


def is_plain_value(aval: Aval) -> bool:
    """Whether this is a whole array in device memory, with no reduction pending."""
    return (
        isinstance(aval, ShapedArray)
        and aval.memory_space == core.MemorySpace.Device
        and not defers_reduction(aval)
    )


def is_on_host(aval: Aval) -> bool:
    return isinstance(aval, ShapedArray) and aval.memory_space == core.MemorySpace.Host


def defers_reduction(aval: Aval) -> bool:
    """Whether an array's type is `unreduced` or `reduced`."""
    return any(each.unreduced or each.reduced for each in (aval.sharding.spec, aval.mat))


def memory_space(aval: Aval, sharding: Sharding | None) -> Any:
    """Where a value lives: as its sharding says, if it has one, else as its type does."""
    kind = sharding and sharding.memory_kind
    return core.mem_kind_to_space(kind) if kind else aval.memory_space
