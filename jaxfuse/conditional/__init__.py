"""`conditional_block`: work that runs, forward and backward, only if a predicate holds."""

from jaxfuse.conditional.block import conditional_block

__all__ = ["conditional_block"]
