"""Generated programs, and their comparison with `jax.jit`.

A case is plain data, and its repr rebuilds it. `families` draws cases, `checking` compares one, and
`workers` runs many in processes that may hang or crash.
"""
