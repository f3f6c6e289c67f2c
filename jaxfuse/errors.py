"""What jaxfuse raises and warns with."""


class JaxfuseError(Exception):
    """A pass failed under `strict=True`, or jaxfuse can't do what was asked."""


class MemoryLimitError(JaxfuseError):
    """No rewrite brought the compiled peak under `memory_limit`. Nothing ran or was donated."""


class JaxfuseWarning(UserWarning):
    """A pass failed and was left out."""
