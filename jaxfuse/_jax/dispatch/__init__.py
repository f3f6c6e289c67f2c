"""The seam between `jax.jit`'s tracing, and its compiling and running.

`private` cuts into `jit` itself, so that a call costs what `jit`'s does. A release of JAX may change
what that relies on, and then `public` does the same job with public functions alone, more slowly.
"""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

import jax

from jaxfuse._jax.dispatch.call import Call, Dispatcher, Jit, Program
from jaxfuse._jax.dispatch.public import PublicJit
from jaxfuse.errors import JaxfuseWarning


def jit(fun: Callable[..., Any], **options: Any) -> Jit:
    return implementation()(fun, options)


@functools.cache
def implementation() -> type[Jit]:
    try:
        private = importlib.import_module("jaxfuse._jax.dispatch.private")
        private.check()
    except Exception as error:
        warnings.warn(
            f"JAX {jax.__version__} has changed the private dispatcher that jaxfuse builds on "
            f"({type(error).__name__}: {error}). Steps are rewritten as usual, but each call now "
            "takes longer in Python. A newer jaxfuse or an older JAX avoids that.",
            JaxfuseWarning,
            stacklevel=2,
        )
        return PublicJit
    return private.PrivateJit
