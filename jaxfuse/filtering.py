"""`filter_fuse`: `fuse` for arguments that hold functions, flags and other things beside arrays."""

import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, overload

import jax
import numpy as np

from jaxfuse.fuse import Fused, fuse, take_attributes
from jaxfuse.report import Report

_ARRAYS = jax.Array, jax.Ref, np.ndarray, np.generic
# Where nothing runs, a shape stands for an array.
_ARRAYS_OR_SHAPES = *_ARRAYS, jax.ShapeDtypeStruct
# Stands for an array that the function holds, and is the keyword for all of those.
_HELD, _OWN = object(), "arrays_of_the_function"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """Stands in a leaf's place, so the tree keeps its paths. `kind` tells 1 from 1.0 and `True`."""

    value: Any
    kind: type


def _hidden(tree: Any, traced: tuple[type, ...] = _ARRAYS) -> Any:
    return jax.tree.map(lambda x: x if isinstance(x, traced) else _Static(x, type(x)), tree)


def _shown(tree: Any) -> Any:
    is_static = lambda node: isinstance(node, _Static)
    return jax.tree.map(lambda x: x.value if is_static(x) else x, tree, is_leaf=is_static)


def _check_hashable(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for name, tree in [*((f"args[{at}]", arg) for at, arg in enumerate(args)), *kwargs.items()]:
        for path, leaf in jax.tree.leaves_with_path(tree):
            try:
                isinstance(leaf, _ARRAYS) or hash(leaf)
            except TypeError as error:
                raise TypeError(
                    f"{name}{jax.tree_util.keystr(path)} is no array, so it is held static, but it "
                    f"can't be hashed: {error}"
                ) from None


@dataclasses.dataclass(frozen=True, eq=False)
class _Shared:
    """All of a function but its arrays, which go in by keyword. If that can't be, they are constants."""

    tree: Any
    leaves: list[Any]
    options: dict[str, Any]

    def function(self, arrays: Sequence[Any]) -> Any:
        given = iter(arrays)
        return self.tree.unflatten(next(given) if x is _HELD else x for x in self.leaves)

    @property
    def passes_arrays(self) -> bool:
        """They must not be donated, and `in_shardings` allows no keyword."""
        can = not self.options.get("donate") and "in_shardings" not in self.options
        return can and any(leaf is _HELD for leaf in self.leaves)

    def fused(self, fun: Callable[..., Any]) -> Fused:
        function = self.function if self.passes_arrays else lambda arrays: fun

        def on_arrays(*args: Any, **kwargs: Any) -> Any:
            own = function(kwargs.pop(_OWN, ()))
            args, kwargs = _shown((args, kwargs))
            _check_hashable(args, kwargs)
            return _hidden(own(*args, **kwargs))

        functools.update_wrapper(on_arrays, fun, updated=())
        if self.passes_arrays:  # The signature would have no place for them.
            del on_arrays.__wrapped__  # type: ignore[attr-defined]
        return fuse(on_arrays, **self.options)


@jax.tree_util.register_pytree_node_class
class FilterFused:
    """A function under `filter_fuse`. It is a pytree of the arrays that the function holds."""

    def __init__(self, fun: Callable[..., Any], options: dict[str, Any]) -> None:
        leaves, tree = jax.tree.flatten(fun)
        shared = _Shared(tree, [_HELD if isinstance(x, _ARRAYS) else x for x in leaves], options)
        take_attributes(self, fun)
        self._fun, self._arrays = fun, [x for x in leaves if isinstance(x, _ARRAYS)]
        self._shared, self._fused = shared, shared.fused(fun)

    def tree_flatten(self) -> tuple[list[Any], tuple[_Shared, Fused | None]]:
        is_general = self._shared.passes_arrays or not self._arrays
        return self._arrays, (self._shared, self._fused if is_general else None)

    @classmethod
    def tree_unflatten(
        cls, static: tuple[_Shared, Fused | None], arrays: Sequence[Any]
    ) -> "FilterFused":
        (shared, fused), new = static, object.__new__(cls)
        take_attributes(new, fun := shared.function(arrays))
        new._fun, new._arrays, new._shared = fun, list(arrays), shared
        new._fused = fused or shared.fused(fun)
        return new

    def _through(
        self,
        method: Callable[..., Any],
        args: Any,
        kwargs: Any,
        traced: tuple[type, ...] = _ARRAYS_OR_SHAPES,
    ) -> Any:
        own = {_OWN: self._arrays} if self._arrays and self._shared.passes_arrays else {}
        return method(*_hidden(args, traced), **_hidden(kwargs, traced), **own)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _shown(self._through(self._fused, args, kwargs, _ARRAYS))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return FilterFused, (self._fun, self._shared.options)

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """As on `fuse`."""
        return self._through(self._fused.explain, args, kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """As on `jax.jit`, for inspection: its inputs and outputs are the arrays alone."""
        return self._through(self._fused.trace, args, kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> "Lowered":
        """As on `jax.jit`. What it compiles takes and returns what this function does."""
        return Lowered(self.trace(*args, **kwargs).lower(), self)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """As on `jax.jit`. Results that are no arrays come back as they are."""
        return _shown(self._through(self._fused.eval_shape, args, kwargs))

    def clear_cache(self) -> None:
        """As on `jax.jit`."""
        self._fused.clear_cache()


@dataclasses.dataclass(frozen=True)
class Lowered:
    """With the attributes of JAX's own."""

    lowered: jax.stages.Lowered
    _function: FilterFused

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("lowered"), name)

    def compile(self, *args: Any, **kwargs: Any) -> "Compiled":
        return Compiled(self.lowered.compile(*args, **kwargs), self._function)


@dataclasses.dataclass(frozen=True)
class Compiled:
    """With the attributes of JAX's own."""

    compiled: jax.stages.Compiled
    _function: FilterFused

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("compiled"), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _shown(self._function._through(self.compiled, args, kwargs, _ARRAYS))


@overload
def filter_fuse(fun: Callable[..., Any], /, **fuse_options: Any) -> FilterFused: ...
@overload
def filter_fuse(
    fun: None = None, /, **fuse_options: Any
) -> Callable[[Callable[..., Any]], FilterFused]: ...
def filter_fuse(fun: Callable[..., Any] | None = None, /, **fuse_options: Any) -> Any:
    """`fuse` with every leaf that is no array held static, as Equinox's `filter_jit` does.

    Python numbers are static too, so a new value compiles again. Such leaves may also be returned.
    The result is a pytree of the arrays that `fun` holds, as a model does. They are never donated.

    Args:
        fun: The step. Leave it out to get a decorator with the other arguments.
        **fuse_options: Whatever `fuse` takes.

    Returns:
        A function with `.explain`, `.trace`, `.lower` and the rest, as from `fuse`.
    """
    if fun is None:
        fuse(**fuse_options)  # Checks them.
        return lambda fun: filter_fuse(fun, **fuse_options)
    if not callable(fun):
        raise TypeError(f"fun must be callable, but got {fun!r}")
    return FilterFused(fun, fuse_options)
