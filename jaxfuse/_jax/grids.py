"""Reading and shortening the grid of a `pallas_call`."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from jax._src import core
from jax.extend.core import JaxprEqn

_READ_THE_GRID = "axis_index", "num_programs", "program_id"


def independent_axes(eqn: JaxprEqn) -> Iterator[tuple[int, list[int | None]]]:
    """Each dimension of the grid whose programs have one entry each of every result, and know of no other.

    With it comes the axis that it runs along in each operand and result.
    """
    mapping = eqn.params["grid_mapping"]
    if eqn.effects or len(mapping.block_mappings) != len(eqn.invars) + len(eqn.outvars):
        return
    is_plain = not mapping.scratch_avals and not _reads_the_grid(eqn.params["jaxpr"])
    for dim, length in enumerate(mapping.grid):
        axes = [_axes_along(each, dim, length) for each in mapping.block_mappings]
        is_apart = all(len(each) <= 1 and None not in each for each in axes)
        if is_apart and all(axes[len(eqn.invars) :]) and (is_plain or dim in mapping.vmapped_dims):
            yield dim, [each[0] if each else None for each in axes]


def with_shorter_grid(eqn: JaxprEqn, axes: Sequence[Any], length: int) -> dict[str, Any]:
    """The parameters for `length` entries along these of its `independent_axes`."""
    dim = next(dim for dim, own in independent_axes(eqn) if own == list(axes))
    mapping = eqn.params["grid_mapping"]

    def shorter(aval: Any, axis: int | None) -> Any:
        return aval.update(
            shape=tuple(length if at == axis else n for at, n in enumerate(aval.shape))
        )

    blocks = (
        dataclasses.replace(each, array_aval=shorter(each.array_aval, axis))
        for each, axis in zip(mapping.block_mappings, axes)
    )
    grid = *mapping.grid[:dim], length, *mapping.grid[dim + 1 :]
    return {
        "grid_mapping": dataclasses.replace(mapping, grid=grid, block_mappings=(*blocks,)),
        "out_avals": tuple(map(shorter, eqn.params["out_avals"], axes[len(eqn.invars) :])),
    }


def _reads_the_grid(jaxpr: Any) -> bool:
    is_read = any(eqn.primitive.name in _READ_THE_GRID for eqn in jaxpr.eqns)
    return is_read or any(map(_reads_the_grid, core.subjaxprs(jaxpr)))


def _axes_along(block: Any, dim: int, length: Any) -> list[int | None]:
    """`None` stands for any other use of the program's number."""
    index_map = getattr(block.index_map_jaxpr, "jaxpr", block.index_map_jaxpr)
    own = index_map.invars[dim]
    if any(atom is own for eqn in index_map.eqns for atom in eqn.invars):
        return [None]
    is_single = lambda at: getattr(block.block_shape[at], "block_size", 1) == 1
    fits = lambda at: is_single(at) and not hasattr(block.block_shape[at], "padding")
    axes = (at for at, atom in enumerate(index_map.outvars) if atom is own)
    return [at if fits(at) and block.array_aval.shape[at] == length else None for at in axes]
