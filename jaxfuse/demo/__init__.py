"""The demo: one model, trained on real text under `jax.jit` and under `fuse`."""
