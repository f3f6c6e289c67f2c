"""What jaxfuse raises and warns with."""


class JaxfuseError(Exception):
    """A pass failed under `strict=True`, or jaxfuse can't do what was asked."""


class MemoryLimitError(JaxfuseError):
    """No rewrite brought the compiled peak under `memory_limit`. Nothing ran or was donated."""


class JaxfuseWarning(UserWarning):
    """Something was left out or done a slower way, such as a pass that failed. The step runs."""
