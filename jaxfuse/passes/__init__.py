"""The rewrites, one module or folder each."""

from jaxfuse.context import Pass


def default_passes() -> tuple[Pass, ...]:
    """The passes that `fuse` runs unless told otherwise, in their order."""
    return ()
