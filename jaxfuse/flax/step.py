"""`train_step`: one decorator for linen and NNX."""

import functools
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, overload

from jaxfuse import _jax
from jaxfuse.flax.donation import flax_state
from jaxfuse.flax.linen import Arguments, is_fresh, settle
from jaxfuse.fuse import Fused, fuse, take_attributes
from jaxfuse.report import Report

if TYPE_CHECKING:
    from jaxfuse.flax.nnx import NnxStep, ObjectArguments


class TrainStep:
    """A function under `train_step`. Call it as you would under `jax.jit` or `nnx.jit`."""

    def __init__(self, fun: Callable[..., Any], options: dict[str, Any]) -> None:
        take_attributes(self, fun)
        self._fun, self._options = fun, {"donate": True} | options
        shardings = self._nnx.stated.jit_options(purified=False) if _nnx_is_loaded() else {}
        self._plain = fuse(fun, **(self._options | shardings))
        self._plain._programs.state_filter = flax_state
        self._has_in_shardings = options.get("in_shardings") is not None
        self._has_run = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if given := self._with_objects(args, kwargs):
            return self._nnx.run(given)
        args, kwargs = self._settled(args, kwargs)
        result = self._plain(*args, **kwargs)
        self._has_run = True
        return result

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """As on `fuse`: compiles and reports, but runs, donates and updates nothing."""
        return self._inspect("explain", args, kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        """As on `jax.jit`. Its `.jaxpr` is the rewritten program."""
        return self._inspect("trace", args, kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        """As on `jax.jit`."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """As on `jax.jit`. NNX objects are left as they are."""
        return self._inspect("eval_shape", args, kwargs)

    def clear_cache(self) -> None:
        """As on `jax.jit`."""
        for each in self._fused:
            each.clear_cache()

    def _cache_size(self) -> int:
        return sum(each._cache_size() for each in self._fused)

    @property
    def _fused(self) -> list[Fused]:
        return [self._plain, self._nnx.pure] if _nnx_is_loaded() else [self._plain]

    @functools.cached_property
    def _nnx(self) -> "NnxStep":
        from jaxfuse.flax.nnx import NnxStep

        return NnxStep(self._fun, self._options)

    def _with_objects(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> "ObjectArguments | None":
        given = self._nnx.find_objects(args, kwargs) if _nnx_is_loaded() else None
        return given if given and given.objects else None

    def _settled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """The arguments of a call without NNX objects, as later calls will have them."""
        may_be_fresh = not self._has_run or any(map(is_fresh, (*args, *kwargs.values())))
        if not may_be_fresh or _jax.is_nested():
            return args, kwargs
        return settle(self._plain._jit, (args, kwargs), stated_shardings=self._has_in_shardings)

    def _inspect(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if given := self._with_objects(args, kwargs):
            return getattr(self._nnx, method)(given)
        args, kwargs = self._settled(args, kwargs)
        return getattr(self._plain, method)(*args, **kwargs)


def _nnx_is_loaded() -> bool:
    """Only then can there be NNX objects. Linen runs on JAX releases where NNX fails to import."""
    return "flax.nnx" in sys.modules


@overload
def train_step(fun: Callable[..., Any], /, **fuse_options: Any) -> TrainStep: ...
@overload
def train_step(
    fun: None = None, /, **fuse_options: Any
) -> Callable[[Callable[..., Any]], TrainStep]: ...
def train_step(fun: Callable[..., Any] | None = None, /, **fuse_options: Any) -> Any:
    """Stands in for `@jax.jit` on a linen step, and for `@nnx.jit` on an NNX step.

    NNX modules, optimizers, metrics and RNG streams among the arguments are updated in place.

    Args:
        fun: The step. Leave it out to get a decorator with the other arguments.
        **fuse_options: Whatever `fuse` takes. Here `donate` is `True` by default, so a snapshot
            that shares arrays with the state has to be a copy.

    Returns:
        A function with `.explain`, `.trace`, `.lower` and the rest, as from `fuse`.
    """
    if fun is None:
        return lambda fun: TrainStep(fun, fuse_options)
    return TrainStep(fun, fuse_options)
