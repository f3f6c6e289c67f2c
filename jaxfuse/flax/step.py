"""`train_step`: one decorator for linen and NNX."""

import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any, overload

import jax
from flax import nnx

from jaxfuse import compat
from jaxfuse.flax.binding import Bindings
from jaxfuse.flax.donation import flax_state
from jaxfuse.flax.linen import Arguments, is_fresh, settle
from jaxfuse.flax.packing import is_object, purify
from jaxfuse.flax.shardings import StatedShardings
from jaxfuse.fuse import fuse
from jaxfuse.report import Report


class TrainStep:
    """A function under `train_step`. Call it as you would under `jax.jit` or `nnx.jit`."""

    def __init__(self, fun: Callable[..., Any], options: dict[str, Any]) -> None:
        if inspect.ismethod(fun) and is_object(fun.__self__):
            raise ValueError(
                f"fun is the bound method {fun.__qualname__}, whose object would not be updated. "
                "Pass the unbound method, and the object as its first argument."
            )
        functools.update_wrapper(self, fun, updated=())
        options = {"donate": True} | options
        stated = StatedShardings(fun, options)
        self._plain = fuse(fun, **(options | stated.jit_options(purified=False)))
        self._pure = fuse(purify(fun, stated), **(options | stated.jit_options(purified=True)))
        self._plain._state_filter = self._pure._state_filter = flax_state
        self._has_in_shardings = options.get("in_shardings") is not None
        self._bindings = Bindings()
        self._has_run = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, tree, objects = _find_objects(args, kwargs)
        if objects:
            return self._run(self._pure, leaves, tree, objects)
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
        traced = self._inspect("trace", args, kwargs)
        return _Stage(traced, self) if _find_objects(args, kwargs)[2] else traced

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        """As on `jax.jit`."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """As on `jax.jit`. NNX objects are left as they are."""
        leaves, tree, objects = _find_objects(args, kwargs)
        if not objects:
            return self._inspect("eval_shape", args, kwargs)
        clones = nnx.clone(list(objects.values()), graph=True)
        return self._run(self._pure.eval_shape, leaves, tree, dict(zip(objects, clones)))

    def _settled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """The arguments of a call without NNX objects, as later calls will have them."""
        may_be_fresh = not self._has_run or any(map(is_fresh, (*args, *kwargs.values())))
        if not may_be_fresh or compat.is_nested():
            return args, kwargs
        return settle(self._plain._jitted, (args, kwargs), stated_shardings=self._has_in_shardings)

    def _run(
        self, pure: Callable[..., Any], leaves: list[Any], tree: Any, objects: dict[int, Any]
    ) -> Any:
        roots = list(objects.values())
        binding, states = self._bindings.bind(roots)
        args, kwargs = _substitute(leaves, tree, zip(objects, binding.pack(states)))
        return binding.update(roots, states, pure(*args, **kwargs))

    def _inspect(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, tree, objects = _find_objects(args, kwargs)
        if objects:
            binding, states = self._bindings.bind(list(objects.values()))
            args, kwargs = _substitute(leaves, tree, zip(objects, binding.pack(states)))
        else:
            args, kwargs = self._settled(args, kwargs)
        return getattr(self._pure if objects else self._plain, method)(*args, **kwargs)


class _Stage:
    """A traced, lowered or compiled NNX step. Once compiled, it takes and updates NNX objects."""

    def __init__(self, stage: Any, step: TrainStep) -> None:
        self._stage, self._step = stage, step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def lower(self, **options: Any) -> "_Stage":
        return _Stage(self._stage.lower(**options), self._step)

    def compile(self, *args: Any, **options: Any) -> "_Stage":
        return _Stage(self._stage.compile(*args, **options), self._step)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._step._run(self._stage, *_find_objects(args, kwargs))


def _find_objects(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Any], Any, dict[int, Any]]:
    """The arguments' leaves and structure, and the NNX objects among the leaves by position."""
    leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=is_object)
    kinds = {kind for kind, leaf in dict(zip(map(type, leaves), leaves)).items() if is_object(leaf)}
    if not kinds:
        return leaves, tree, {}
    return leaves, tree, {i: leaf for i, leaf in enumerate(leaves) if type(leaf) in kinds}


def _substitute(leaves: list[Any], tree: Any, replacements: Iterable[tuple[int, Any]]) -> Arguments:
    for index, replacement in replacements:
        leaves[index] = replacement
    return tree.unflatten(leaves)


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
        A function with `.explain`, `.trace`, `.lower` and `.eval_shape`, as from `fuse`.
    """
    if fun is None:
        return lambda fun: TrainStep(fun, fuse_options)
    return TrainStep(fun, fuse_options)
