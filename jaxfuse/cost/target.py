"""Devices as records. What differs by platform or by release of JAX is a field here.

No GPU figure was measured by this project: `python -m benchmarks gpu` prints those that can be.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax

from jaxfuse import _jax
from jaxfuse.ir import Price

_GB, _TERA = 1e9, 1e12
_UNITS = "F8", "F16", "TF32", "F32", "F64"
_SHARE_IF_CACHED = 0.5  # A guess.


@dataclasses.dataclass(frozen=True)
class Compiler:
    """What XLA does on a platform.

    Attributes:
        breadth_first: Whether it starts all that is ready. Otherwise it orders work to save memory.
        frugal_options: The options that choose a scheduler which saves memory, if it isn't the usual.
        orders_by_barriers: Whether a barrier lasts until it schedules.
        needs_fences: Whether a loop copies a stack that it updates, unless barriers part the reads
            from the writes.
        keeps_fences: Whether those barriers last until it fuses.
        repeats_expensive_work: Whether it fuses a transcendental function into several readers.
        fuses_into_products: Whether a matrix product reads and writes through a transposition.
        transposes_left_factor: Whether a product copies a left factor that it reads transposed.
        lopsided_factors: From this ratio of sizes on, it pays to swap such factors.
        lays_out_inner_convolutions: Whether convolutions get their fast layout in loops and branches.
        least_float_bytes: Narrower floats are sent in this width.
        rewrites_sums: Whether it merges sums over devices, and scatters one that each needs a part of.
        combined_bytes: Neighbouring collectives become one until it sends this much.
        contested_copies: It may copy a donated input if nothing orders its update after its readers.
            Some copies lie in other donated buffers. This is the part that doesn't, under the usual
            scheduler and under the frugal one.
        fuses_masks: Whether a mask over a large array joins its neighbours, and so takes no buffer.
        fuses_indexing: Whether a gather joins its readers, and a scatter computes its own updates.
        batches_products: Whether a batch of small products is faster than each alone.
        steers_from_host: Whether the device waits for the host at each test of a `while`.
        runs_kernels: Whether jaxfuse's Pallas kernels are for this platform.
    """

    breadth_first: bool = False
    frugal_options: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    orders_by_barriers: bool = True
    needs_fences: bool = False
    keeps_fences: bool = True
    repeats_expensive_work: bool = True
    fuses_into_products: bool = True
    transposes_left_factor: bool = False
    lopsided_factors: int = 8
    lays_out_inner_convolutions: bool = True
    least_float_bytes: int = 1
    rewrites_sums: bool = True
    combined_bytes: int = 30 << 20
    contested_copies: tuple[float, float] = (0, 0)
    fuses_masks: bool = True
    fuses_indexing: bool = True
    batches_products: bool = False
    steers_from_host: bool = False
    runs_kernels: bool = False

    def is_frugal(self, options: Mapping[str, Any]) -> bool:
        return bool(self.frugal_options) and self.frugal_options.items() <= options.items()


@dataclasses.dataclass(frozen=True)
class Target:
    """One device. Rates are for each second.

    Attributes:
        memory_bytes: All of its memory, or `None` where that is the host's.
        bandwidth: Bytes to or from that memory.
        link_bandwidth: Bytes that it sends to its neighbour.
        product_flops: In matrix products, by the type in which the factors are multiplied.
        elementwise_flops: In anything else.
        flops_for: How many of those take as long as one element of other work.
        launch_seconds: What a kernel takes however small it is.
        branch_seconds: What a `cond` takes, or one test of a `while`.
        collective_seconds: What a collective takes however little it sends.
        host_bandwidth: Bytes to or from pinned host memory, or 0 if that is no other memory.
        resident_bytes: The temporaries that cost no time. Memory beyond is mapped anew on each call.
        mapping_bandwidth: The bytes of that memory that can be mapped.
        cache_bytes: A temporary up to this size is likely to be in a cache.
        line_bytes: Memory is read in pieces of this size.
        fastest_tile_bytes: Tiles of this size stay in a cache from one kernel to the next.
        block_bytes: A block of attention's scores is large enough to hide its launches from this size on.
        wake_seconds: What a kernel that is shared among threads takes on top.
        free_flops_per_byte: Work this cheap is done again sooner than its result is stored and read.
        launch_bound_elements: Up to here, updating an array takes less time than a launch does.
        least_shared_launches: Fewer launches than this aren't worth compiling a kernel for.
    """

    name: str
    platform: str
    compiler: Compiler
    memory_bytes: int | None
    bandwidth: float
    link_bandwidth: float
    product_flops: Mapping[str, float] = dataclasses.field(hash=False)
    elementwise_flops: float
    flops_for: Mapping[Price, float] = dataclasses.field(hash=False)
    launch_seconds: float
    branch_seconds: float
    collective_seconds: float
    host_bandwidth: float = 0
    resident_bytes: float = math.inf
    mapping_bandwidth: float = math.inf
    cache_bytes: int = 8 << 20
    line_bytes: int = 64
    fastest_tile_bytes: float = math.inf
    block_bytes: int = 256 << 20
    wake_seconds: float = 0
    free_flops_per_byte: float = 8
    launch_bound_elements: int = 2**16
    least_shared_launches: int = 8

    def share_from_memory(self, temporary_bytes: int | None) -> float:
        """What reading or writing a value costs, as a part of the usual. An input has `None`."""
        fits = temporary_bytes is not None and temporary_bytes <= self.cache_bytes
        return _SHARE_IF_CACHED if fits else 1

    def seconds_to_hold(self, temporary_bytes: float) -> float:
        return max(temporary_bytes - self.resident_bytes, 0) / self.mapping_bandwidth


# Two AMD EPYC cores, as `python -m benchmarks cpu_target` measures them, rounded. Only the ratios
# decide anything. The link is Gloo between two processes, from the `two_processes` benchmark.
# Two AMD EPYC cores, rounded. `python -m benchmarks cpu_target` and `benchmarks.prices` measure yours.
CPU = Target(
    name="CPU",
    platform="cpu",
    compiler=Compiler(
        breadth_first=True,
        frugal_options={"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"},
        orders_by_barriers=False,
        needs_fences=True,
        keeps_fences=_jax.CPU_KEEPS_BARRIERS,
        repeats_expensive_work=False,
        fuses_into_products=False,
        transposes_left_factor=True,
        lays_out_inner_convolutions=False,
        least_float_bytes=4,
        rewrites_sums=False,
        fuses_masks=False,
        fuses_indexing=False,
        contested_copies=(0.5, 0.3),  # Fitted to transformers of three sizes.
    ),
    memory_bytes=None,
    bandwidth=20 * _GB,
    link_bandwidth=0.3 * _GB,
    product_flops=dict.fromkeys(("F8", "F16", "TF32", "F32"), 100e9) | {"F64": 50e9},
    elementwise_flops=20e9,
    flops_for={
        Price.ELEMENTARY: 8,
        Price.COMPOUND: 40,
        Price.SPECIAL: 250,
        Price.ITERATED: 1800,
        Price.DRAW: 180,
        Price.CUMULATIVE: 70,
        Price.SELECTION: 50,
        Price.SORT: 180,
        Price.FOURIER: 4,
    },
    launch_seconds=0.5e-6,
    branch_seconds=2.5e-6,
    collective_seconds=500e-6,
    resident_bytes=128 << 20,
    mapping_bandwidth=2 * _GB,
    fastest_tile_bytes=2 << 20,
    block_bytes=1 << 20,
    wake_seconds=10e-6,
)


def _gpu(name: str, memory_bytes: int, gb: tuple[float, ...], tera: tuple[float, ...]) -> Target:
    """`gb` are the GB/s of memory, and of NVLink and PCIe one way.

    `tera` are the dense TFLOP/s of products in each of `_UNITS`. That of float32 serves all else.
    """
    return Target(
        name=name,
        platform="gpu",
        compiler=Compiler(batches_products=True, steers_from_host=True, runs_kernels=True),
        memory_bytes=memory_bytes,
        bandwidth=gb[0] * _GB,
        link_bandwidth=gb[1] * _GB,
        product_flops={unit: rate * _TERA for unit, rate in zip(_UNITS, tera)},
        elementwise_flops=tera[_UNITS.index("F32")] * _TERA,
        flops_for={
            Price.ELEMENTARY: 20,
            Price.COMPOUND: 60,
            Price.SPECIAL: 120,
            Price.ITERATED: 2000,
            Price.DRAW: 200,
            Price.CUMULATIVE: 300,
            Price.SELECTION: 1000,
            Price.SORT: 500,
            Price.FOURIER: 30,
        },
        # Guesses. A `cond` waits while its predicate goes to the host, for about as long as an
        # H100 needs for 2**33 FLOPs.
        launch_seconds=1e-6,
        branch_seconds=17e-6,
        collective_seconds=20e-6,
        host_bandwidth=gb[2] * _GB,
        free_flops_per_byte=16,
    )


# The SXM boards. Sizes are XLA's own, but the H200's is what real cards report. TF32 is taken as half of 16
# bits, and 64 bits as plain float32. `python -m benchmarks gpu costs prices` measures what is guessed.
# Bandwidths: https://acecloud.ai/blog/nvidia-b200-vs-h200-h100-a100
# The A100's and B200's rates: https://hmc-tech.com/gpus/nvidia-a100-sxm-vs-nvidia-b200
# The H100's and H200's rates: https://github.com/jax-ml/scaling-book/blob/main/gpus.md
A100 = _gpu("A100", 85_100_068_864, (2039, 300, 32), (312, 312, 156, 19.5, 19.5))
H100 = _gpu("H100", 84_942_979_072, (3350, 450, 64), (1979, 989, 495, 67, 67))
H200 = _gpu("H200", 150_109_880_320, (4800, 450, 64), (1979, 989, 495, 67, 67))
B200 = _gpu("B200", 191_502_876_672, (7700, 900, 64), (4500, 2250, 1100, 75, 37))
# By compute capability.
_GENERATIONS = {8.0: A100, 9.0: H100, 10.0: B200}


def target_for(platform: str, device: jax.Device | None = None) -> Target:
    """An unknown GPU takes the record of the nearest generation, and another accelerator the H100's."""
    if platform == "cpu":
        return CPU
    if platform != "gpu":
        return dataclasses.replace(H100, platform=platform, compiler=Compiler(), memory_bytes=None)
    kind = device.device_kind if device else ""
    if named := next((each for each in (A100, H100, H200, B200) if each.name in kind), None):
        return named
    capability = getattr(device, "compute_capability", "")
    generation = float(capability) if capability[:1].isdigit() else 9.0
    return _GENERATIONS[min(_GENERATIONS, key=lambda known: abs(known - generation))]
