"""What differs between the releases of JAX."""

import jax

JAX_VERSION: tuple[int, ...] = jax.__version_info__

# XLA:CPU once dropped `optimization_barrier` before fusion, and then copies what a loop updates.
CPU_KEEPS_BARRIERS = JAX_VERSION >= (0, 12)
# Before this, a Mosaic GPU kernel can't update its operands in place.
HAS_MOSAIC_GPU = JAX_VERSION >= (0, 11, 2)
HAS_TRITON = JAX_VERSION < (0, 12, 2)
