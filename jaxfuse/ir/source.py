"""Which line of the user's code an equation came from."""

import functools
import os
import sysconfig

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfuse import _jax

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DEMO = os.path.join(_PACKAGE, "demo")


@functools.lru_cache(maxsize=4096)
def _is_library(filename: str) -> bool:
    installed = filename.startswith((_PACKAGE, sysconfig.get_path("stdlib")))
    installed |= "site-packages" in filename or "dist-packages" in filename
    return installed and not filename.startswith(_DEMO)


def is_library_function(jaxpr: ClosedJaxpr) -> bool:
    return _is_library(jaxpr.jaxpr.debug_info.func_filename or _PACKAGE)


def user_line(eqn: JaxprEqn) -> tuple[str, int] | None:
    """The innermost file and line outside installed libraries, else the innermost outside JAX."""
    fallback = None
    for filename, line in _jax.frames(eqn.source_info.traceback):
        if not _is_library(filename):
            return filename, line
        if fallback is None and not filename.startswith(_PACKAGE):
            fallback = filename, line
    return fallback
