"""Train steps for Flax: a stand-in for `jax.jit` and `nnx.jit`, and a step builder."""

from jaxfuse.flax.builder import make_train_step
from jaxfuse.flax.step import train_step

__all__ = ["make_train_step", "train_step"]
