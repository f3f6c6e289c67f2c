"""GPUs that can be compiled for without being there."""

import functools

import jax
from jax.experimental import topologies

from jaxfuse.arguments import check_count
from jaxfuse.cost.target import H100
from jaxfuse.errors import JaxfuseError

_H100 = """
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  driver_version: "13.0.0"  runtime_version: "13.0.0"  compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0"  cub_version: "3.1.2"
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
# For each model, XLA's description of it and ours.
_MODELS = {"h100": (_H100, H100)}
_memory_of: dict[jax.Device, int | None] = {}


def offline_devices(model: str, count: int = 1) -> list[jax.Device]:
    """Returns compile-only GPUs, for a mesh or a sharding.

    Give shapes on them to `explain` or `lower` to see launches, collectives and memory as XLA's
    GPU compiler makes them. No GPU is needed, only the CUDA compiler. They can't run anything.

    Args:
        model: The kind of GPU: `"h100"`.
        count: How many.
    """
    name = model.strip().lower() if isinstance(model, str) else None
    if name not in _MODELS:
        raise ValueError(f"unknown GPU model {model!r}. The known models are: {', '.join(_MODELS)}")
    check_count("count", count)
    return list(_devices(name, count))


def offline_memory(device: jax.Device) -> int | None:
    """The bytes of a device from `offline_devices`, and `None` for any other."""
    return _memory_of.get(device)


@functools.cache
def _devices(model: str, count: int) -> tuple[jax.Device, ...]:
    description, target = _MODELS[model]
    try:
        topology = topologies.get_topology_desc(
            model, "cuda", target_config=description, topology=f"1x1x{count}"
        )
    except RuntimeError as error:
        raise JaxfuseError(
            "offline_devices needs JAX's CUDA compiler, which runs on Linux. Install it with\n"
            '  pip install "jax[cuda13-local]" nvidia-cuda-nvcc\n'
            f"and, on a machine without a GPU, set JAX_PLATFORMS=cpu. JAX said: {error}"
        ) from error
    _memory_of.update(dict.fromkeys(topology.devices, target.memory_bytes))
    return tuple(topology.devices)
