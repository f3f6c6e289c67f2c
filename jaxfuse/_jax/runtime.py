"""The state of a call, and the runtime's errors."""

import os
from typing import Any, NamedTuple

import jax
from jax._src import config, core, path

# With these options a process tunes its GPU kernels by itself.
OWN_AUTOTUNING = {"xla_gpu_shard_autotuning": False}


def is_nested() -> bool:
    """Whether a transformation is tracing the caller."""
    return not core.trace_state_clean()


def is_staged() -> bool:
    """Whether the caller is being traced into a jaxpr, as under an outer `jit`."""
    return core.unsafe_am_i_under_a_jit()


def is_shared_donation(error: Exception) -> bool:
    """Whether the runtime refused a call because a donated buffer was passed twice."""
    wordings = ("donate the same buffer twice", "previously donated", "used by the same call")
    return any(wording in str(error) for wording in wordings)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the compiler or the runtime refused a program for its size."""
    said = str(error).lower() if isinstance(error, jax.errors.JaxRuntimeError) else ""
    return isinstance(error, MemoryError) or "resource_exhausted" in said or "out of memory" in said


def key_buffer(keys: Any) -> jax.Array:
    """The array that holds PRNG keys. `jax.random.key_data` may copy it."""
    return keys._base_array


class GpuAllocator(NamedTuple):
    """How JAX would take a GPU's memory in this environment.

    Attributes:
        fraction: The part of the card that its pool starts with, or is limited to.
        reserves: Whether it takes that part at once.
        grows: Whether it goes on to the whole card.
        keeps_limit: Whether the limit that it reports is one. That of `cuda_async` isn't.
        pinned_bytes: The most of the host's memory that it pins for each device.
    """

    fraction: float
    reserves: bool
    grows: bool
    keeps_limit: bool
    pinned_bytes: int


def gpu_allocator() -> GpuAllocator:
    from jaxlib import xla_client

    options: Any = xla_client.generate_pjrt_gpu_plugin_options()
    reserves, is_async = options.get("preallocate", True), options["allocator"] == "cuda_async"
    grows = is_async or (reserves and options.get("memory_fraction_policy", "").endswith("+"))
    pinned = os.environ.get("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "").strip()
    pinned_gib = int(pinned) if pinned.isdecimal() else 64  # As XLA reads it.
    fraction = options.get("memory_fraction", 0.75)
    return GpuAllocator(fraction, reserves, grows, not is_async, pinned_gib << 30)


def compile_alone(lowered: jax.stages.Lowered, platform: str) -> jax.stages.Compiled:
    """Waits for no other process, and gives the same program in each.

    XLA would share its autotuning among them, and wait a day for one that failed or never came.
    """
    untuned = {"xla_gpu_autotune_level": 0, **OWN_AUTOTUNING}
    with config.share_binary_between_hosts(False):
        return lowered.compile(untuned if platform == "gpu" else None)


def compilation_cache_folder() -> Any:
    """The path of JAX's persistent cache, which may be remote, or `None` if that is off."""
    folder = config.enable_compilation_cache.value and config.compilation_cache_dir.value
    return path.Path(folder) if folder else None


def distributed_store() -> Any:
    """The key-value store of `jax.distributed`, or `None` if that is not running."""
    from jax._src import distributed

    return distributed.global_state.client
