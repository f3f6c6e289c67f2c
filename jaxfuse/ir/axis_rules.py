"""How one axis passes through a primitive without its rows being mixed.

Cut the dimension into tiles. An `AxisRule` says that the primitive, given one tile's part of each
operand, yields that tile's part of each result. Each function here lists the rules of one family.
"""

import dataclasses
import enum
import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.lax import GatherScatterMode

from jaxfuse import _jax


class Partial(enum.Enum):
    """A tile's share of a value, and how the shares combine."""

    SUM = "reduce_sum"
    MAX = "reduce_max"
    MIN = "reduce_min"
    ALL = "reduce_and"
    ANY = "reduce_or"


# What a tile holds of a value: its rows along an axis, a share, or with `None` the whole of it.
Part = int | Partial | None


@dataclasses.dataclass(frozen=True)
class AxisRule:
    operands: tuple[Part, ...]
    results: tuple[Part, ...]
    # For each sub-jaxpr, the rules of the equations that depend on the tile, by position.
    inner: tuple[dict[int, "AxisRule"], ...] = ()
    # Whether the primitive counts or indexes along the dimension, and so needs the tile's offset.
    positional: bool = False
    # Rules along other axes, of each of which a tile holds one entry.
    beside: tuple["AxisRule", ...] = ()


def _shape(eqn: JaxprEqn, operand: int = 0) -> tuple[int, ...]:
    return eqn.invars[operand].aval.shape


def _result_shape(eqn: JaxprEqn) -> tuple[int, ...]:
    return eqn.outvars[0].aval.shape


def _others(rank: int, *excluded: Iterable[int]) -> list[int]:
    taken = {axis for axes in excluded for axis in axes}
    return [axis for axis in range(rank) if axis not in taken]


def _rule(eqn: JaxprEqn, operands: dict[int, Part], result: Part) -> AxisRule:
    """Operands that aren't named are whole. All results are alike."""
    parts = (_plain(operands.get(position)) for position in range(len(eqn.invars)))
    return AxisRule(tuple(parts), (_plain(result),) * len(eqn.outvars))


def _plain(part: Part) -> Part:
    """A primitive's parameters may hold NumPy's integers, and an axis is known by being an `int`."""
    return part if part is None or isinstance(part, Partial) else int(part)


def _positional(eqn: JaxprEqn, operands: dict[int, Part], result: Part) -> AxisRule:
    return dataclasses.replace(_rule(eqn, operands, result), positional=True)


def aligned(eqn: JaxprEqn, mixed: Iterable[int] = ()) -> Iterator[AxisRule]:
    """The axes line up, and operands without one, or of size 1 along it, are broadcast."""
    shape, shapes = _result_shape(eqn), [atom.aval.shape for atom in eqn.invars]
    for axis in _others(len(shape), mixed):
        along = [i for i, each in enumerate(shapes) if each[axis : axis + 1] == (shape[axis],)]
        yield _rule(eqn, dict.fromkeys(along, axis), axis)


def all_but(*names: str) -> Callable[[JaxprEqn], Iterator[AxisRule]]:
    """The rule of a primitive that mixes only the axes that these parameters name."""

    def rule(eqn: JaxprEqn) -> Iterator[AxisRule]:
        named = [eqn.params[name] for name in names]
        return aligned(eqn, [a for v in named for a in (v if isinstance(v, tuple) else (v,))])

    return rule


def unchanged(eqn: JaxprEqn) -> Iterator[AxisRule]:
    """Slicing, updating and repeating leave an axis alone if all arrays have it at one size."""
    shapes = [atom.aval.shape for atom in (*eqn.invars, *eqn.outvars) if atom.aval.shape]
    if len({len(shape) for shape in shapes}) != 1:
        return iter(())
    return aligned(eqn, [axis for axis, sizes in enumerate(zip(*shapes)) if len({*sizes}) > 1])


def unpadded(eqn: JaxprEqn) -> Iterator[AxisRule]:
    return aligned(eqn, [axis for axis, pad in enumerate(eqn.params["padding_config"]) if any(pad)])


def outside_window(eqn: JaxprEqn) -> Iterator[AxisRule]:
    names = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    steps = zip(*(eqn.params[name] for name in names if name in eqn.params))
    settings = enumerate(zip(steps, eqn.params["padding"]))
    return aligned(eqn, [axis for axis, (step, pad) in settings if {*step} != {1} or any(pad)])


def bitcast(eqn: JaxprEqn) -> Iterator[AxisRule]:
    return aligned(eqn, [min(len(_shape(eqn)), len(_result_shape(eqn)))])


def broadcast(eqn: JaxprEqn) -> Iterator[AxisRule]:
    placed = enumerate(eqn.params["broadcast_dimensions"])
    source = {axis: own for own, axis in placed if _shape(eqn)[own] == _result_shape(eqn)[axis]}
    for axis in range(len(_result_shape(eqn))):
        yield _rule(eqn, {0: source.get(axis)}, axis)


def transpose(eqn: JaxprEqn) -> Iterator[AxisRule]:
    for axis, source in enumerate(eqn.params["permutation"]):
        yield _rule(eqn, {0: int(source)}, axis)


def reshape(eqn: JaxprEqn) -> Iterator[AxisRule]:
    """Axes that start at the same offset share their major part, whatever is merged behind it."""
    before, after = _shape(eqn), _result_shape(eqn)
    # The `dimensions` of a squeeze are those that it drops.
    order = (eqn.primitive.name == "reshape" and eqn.params["dimensions"]) or range(len(before))
    starts = {math.prod(after[:axis]): axis for axis in range(len(after)) if after[axis] > 1}
    offset = 1
    for axis in order:
        if before[axis] > 1 and offset in starts:
            yield _rule(eqn, {0: int(axis)}, starts[offset])
        offset *= before[axis]


def stack(eqn: JaxprEqn) -> Iterator[AxisRule]:
    for own, axis in enumerate(_others(len(_result_shape(eqn)), [eqn.params["axis"]])):
        yield _rule(eqn, dict.fromkeys(range(len(eqn.invars)), own), axis)


def reduce(eqn: JaxprEqn) -> Iterator[AxisRule]:
    axes = eqn.params["axes"] if "axes" in eqn.params else (eqn.params["axis"],)
    for axis, own in enumerate(_others(len(_shape(eqn)), axes)):
        yield _rule(eqn, {0: own}, axis)
    for partial in Partial:
        if partial.value == eqn.primitive.name:
            yield from (_rule(eqn, {0: int(axis)}, partial) for axis in axes)


def top_k(eqn: JaxprEqn) -> Iterator[AxisRule]:
    return aligned(eqn, [eqn.params.get("axis", -1) % len(_shape(eqn))])


def dot(eqn: JaxprEqn) -> Iterator[AxisRule]:
    contracted, batch = eqn.params["dimension_numbers"]
    sources: list[dict[int, Part]] = [{0: int(left), 1: int(right)} for left, right in zip(*batch)]
    for side in (0, 1):
        free = _others(len(_shape(eqn, side)), contracted[side], batch[side])
        sources += [{side: axis} for axis in free]
    for axis, operands in enumerate(sources):
        yield _rule(eqn, operands, axis)
    if eqn.outvars[0].aval.dtype != bool:
        for left, right in zip(*contracted):
            yield _rule(eqn, {0: int(left), 1: int(right)}, Partial.SUM)


def scaled_dot(eqn: JaxprEqn) -> Iterator[AxisRule]:
    """Each scale has the axes of its factor, and is shorter only along those that are summed."""
    for rule in dot(eqn):
        if rule.results != (Partial.SUM,):
            yield dataclasses.replace(rule, operands=(rule.operands[:2] * 2)[: len(eqn.invars)])


def _of_groups(eqn: JaxprEqn) -> Iterator[tuple[bool, AxisRule]]:
    """The rules of a `ragged_dot`, each with whether the groups divide that axis."""
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    (contracted, batch), [ragged] = numbers.dot_dimension_numbers, numbers.lhs_ragged_dimensions
    if ragged in batch[0] or eqn.params["group_offset"] is not None:
        return
    skipped = (), numbers.rhs_group_dimensions
    free = [
        {side: axis}
        for side in (0, 1)
        for axis in _others(len(_shape(eqn, side)), contracted[side], batch[side], skipped[side])
    ]
    places: list[tuple[dict[int, int], Part]] = [
        (each, len(_result_shape(eqn)) - len(free) + at) for at, each in enumerate(free)
    ]
    places += [({0: left, 1: right}, Partial.SUM) for left, right in zip(*contracted)]
    for operands, result in places:
        # Sizes with several axes have some of the left factor's.
        if operands.get(0, ragged) == ragged or len(_shape(eqn, 2)) == 1:
            yield operands.get(0) == ragged, _rule(eqn, {**operands}, result)


def beside_groups(eqn: JaxprEqn) -> Iterator[AxisRule]:
    return (rule for is_ragged, rule in _of_groups(eqn) if not is_ragged)


def grouped(eqn: JaxprEqn) -> Iterator[AxisRule]:
    """A tile of the rows has what falls into it of each group."""
    rules = (rule for is_ragged, rule in _of_groups(eqn) if is_ragged)
    return (dataclasses.replace(rule, positional=True) for rule in rules)


def leading(eqn: JaxprEqn, mixed: int) -> Iterator[AxisRule]:
    """All arrays begin with the axes of a batch. The first has `mixed` more."""
    for axis in range(len(_shape(eqn)) - mixed):
        yield _rule(eqn, dict.fromkeys(range(len(eqn.invars)), axis), axis)


def triangular_solve(eqn: JaxprEqn) -> Iterator[AxisRule]:
    """Each right-hand side is solved on its own too."""
    axis = len(_shape(eqn)) - (1 if eqn.params["left_side"] else 2)
    return itertools.chain(leading(eqn, 2), [_rule(eqn, {1: axis}, axis)])


def reduce_with(eqn: JaxprEqn) -> Iterator[AxisRule]:
    """Arrays, and then a starting value for each."""
    for axis, own in enumerate(_others(len(_shape(eqn)), eqn.params["dimensions"])):
        yield _rule(eqn, dict.fromkeys(range(len(eqn.outvars)), own), axis)


def convolution(eqn: JaxprEqn) -> Iterator[AxisRule]:
    image, kernel, result = eqn.params["dimension_numbers"]
    if eqn.params["batch_group_count"] == 1:
        yield _rule(eqn, {0: image[0]}, result[0])
    if eqn.params["batch_group_count"] == eqn.params["feature_group_count"] == 1:
        yield _rule(eqn, {1: kernel[0]}, result[1])
    # A kernel's gradient is a convolution that has the batch as its input features.
    if eqn.params["feature_group_count"] == 1 and eqn.outvars[0].aval.dtype != bool:
        yield _rule(eqn, {0: image[1], 1: kernel[1]}, Partial.SUM)


def gather(eqn: JaxprEqn) -> Iterator[AxisRule]:
    numbers, shape = eqn.params["dimension_numbers"], _shape(eqn)
    paired = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims))
    for own, axis in enumerate(_others(len(_result_shape(eqn)), numbers.offset_dims)):
        yield _rule(eqn, {0: paired.get(own), 1: own}, axis)
    windows = _others(len(shape), numbers.collapsed_slice_dims, numbers.operand_batching_dims)
    for own, axis in zip(windows, numbers.offset_dims):
        if eqn.params["slice_sizes"][own] == shape[own] and own not in numbers.start_index_map:
            yield _rule(eqn, {0: own}, axis)


def scatter(eqn: JaxprEqn) -> Iterator[AxisRule]:
    numbers, shape, updates = eqn.params["dimension_numbers"], _shape(eqn), _shape(eqn, 2)
    paired = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims))
    for index, update in enumerate(_others(len(updates), numbers.update_window_dims)):
        if index in paired:
            yield _rule(eqn, {0: paired[index], 1: index, 2: update}, paired[index])
        elif eqn.primitive.name == "scatter-add" and eqn.outvars[0].aval.dtype != bool:
            yield _rule(eqn, {0: Partial.SUM, 1: index, 2: update}, Partial.SUM)
    windows = _others(len(shape), numbers.inserted_window_dims, numbers.operand_batching_dims)
    for own, update in zip(windows, numbers.update_window_dims):
        if updates[update] == shape[own] and own not in numbers.scatter_dims_to_operand_dims:
            yield _rule(eqn, {0: own, 2: update}, own)


def gridded(eqn: JaxprEqn) -> Iterator[AxisRule]:
    for _, axes in _jax.independent_axes(eqn):
        yield AxisRule(tuple(axes[: len(eqn.invars)]), tuple(axes[len(eqn.invars) :]))


def sequences(eqn: JaxprEqn) -> Iterator[AxisRule]:
    """cuDNN's attention keeps them apart, unless it draws, packs or pages them, or sums over them."""
    shapes, batch = [atom.aval.shape for atom in eqn.invars], _shape(eqn)[:1]
    is_plain = not eqn.params["dropout_rate"] and not eqn.params.get("score_mod")
    is_plain = is_plain and not any(map(math.prod, shapes[6:10]))
    if is_plain and all(var.aval.shape[:1] == batch for var in eqn.outvars):
        yield _rule(eqn, {at: 0 for at, shape in enumerate(shapes) if shape[:1] == batch}, 0)


def counted(eqn: JaxprEqn) -> Iterator[AxisRule]:
    """A tile of an `iota` counts on from where it starts."""
    yield _positional(eqn, {}, eqn.params["dimension"])


def drawn(eqn: JaxprEqn) -> Iterator[AxisRule]:
    """With partitionable Threefry, each element's bits are a hash of the key and of its position."""
    key = eqn.invars[0].aval
    if _jax.generator_of(key) == "threefry2x32" and _jax.draws_by_position(eqn):
        for axis in range(len(_result_shape(eqn))):
            own: dict[int, Part] = {0: axis} if axis < key.ndim else {}
            yield _rule(eqn, own, axis) if own else _positional(eqn, own, axis)


def picked(eqn: JaxprEqn) -> Iterator[AxisRule]:
    """Each element that a `gather` picks lies in one tile. The others add zero."""
    if _has_plain_indices(eqn) and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.number):
        for axis in eqn.params["dimension_numbers"].start_index_map:
            if eqn.params["slice_sizes"][axis] == 1:
                yield _positional(eqn, {0: axis}, Partial.SUM)


def placed(eqn: JaxprEqn) -> Iterator[AxisRule]:
    """Each tile of a `scatter` takes the updates that fall into it."""
    numbers = eqn.params["dimension_numbers"]
    indexed = numbers.scatter_dims_to_operand_dims
    if _has_plain_indices(eqn) and {*indexed} <= {*numbers.inserted_window_dims}:
        yield from (_positional(eqn, {0: axis}, axis) for axis in indexed)


def _has_plain_indices(eqn: JaxprEqn) -> bool:
    """Whether an offset can be taken from them, and they are either clipped or checked."""
    dtype = eqn.invars[1].aval.dtype
    wide = dtype.kind == "i" and dtype.itemsize >= 4 and max(_shape(eqn), default=0) < 2**31
    return wide and eqn.params["mode"] is not GatherScatterMode.ONE_HOT
