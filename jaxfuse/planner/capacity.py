"""What a device's allocator can give to a step."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxfuse import _jax
from jaxfuse._jax.meeting import answers
from jaxfuse.cost.offline import offline_memory

# For the next batch, small live arrays and the gaps between buffers. A guess.
_HEADROOM = 0.01
# CUDA's context, its libraries and NCCL get this part of a card, up to these bytes.
_CUDA_SHARE, _CUDA_BYTES = 0.05, 2 << 30
# Cards of one kind differ by a few MiB. Rounding gives them, and compile-only ones, the same figure.
_GRAINS = 128
# A process that is later than this is taken to have devices like the others.
_PATIENCE_SECONDS = 30


class Room(NamedTuple):
    """The allocator's own `pool`, and the `most` that it can give if it grows beyond that."""

    pool: int
    most: int


def room_on(devices: Sequence[jax.Device]) -> Room | None:
    """The least of any of the devices, in whichever process. `None` if they report no size."""
    if cards := [size for size in map(offline_memory, devices) if size]:
        return _on_a_card(min(cards), _jax.gpu_allocator().grows)
    own = [each for each in devices if each.process_index == each.client.process_index()]
    if not (rooms := list(filter(None, map(_reported_by, own)))):
        return None
    if len(own) < len(devices):
        question = f"memory of {sorted(each.id for each in devices)}"
        processes = {each.process_index for each in devices}
        said = answers(question, processes, _least(rooms), _PATIENCE_SECONDS)
        return _least(list(said.values()) if said else rooms)
    return _least(rooms)


def less_headroom(allocator: int) -> int:
    grain = 1 << (allocator // _GRAINS).bit_length() >> 1 or 1
    return int(allocator * (1 - _HEADROOM)) // grain * grain


def _least(rooms: Sequence[Sequence[int]]) -> Room:
    return Room(*map(min, zip(*rooms)))


def _reported_by(device: jax.Device) -> Room | None:
    stats = None
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # On Pathways, and if it only compiles.
        stats = device.memory_stats()
    if not stats or not (limit := stats.get("bytes_limit")):
        return None
    allocator = _jax.gpu_allocator()
    if not allocator.keeps_limit:
        return Room(limit, max(limit, _less_cuda(int(limit / allocator.fraction))))
    # Only a pool that grows is reserved and yet below its limit. That limit is the whole card.
    is_short = allocator.reserves and 0 < stats.get("pool_bytes", 0) < 0.99 * limit
    grows = is_short or (allocator.grows and device.platform == "gpu")
    return _on_a_card(limit, grows) if grows and device.platform != "tpu" else Room(limit, limit)


def _on_a_card(card: int, grows: bool) -> Room:
    pool = int(_jax.gpu_allocator().fraction * card)
    return Room(pool, max(pool, _less_cuda(card)) if grows else pool)


def _less_cuda(card: int) -> int:
    return card - min(int(_CUDA_SHARE * card), _CUDA_BYTES)
