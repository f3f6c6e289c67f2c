"""`train_step`: one decorator for linen and NNX."""

import functools
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, overload

from jaxfuse import _jax
from jaxfuse.arguments import check_choice
from jaxfuse.flax.donation import flax_state
from jaxfuse.flax.linen import Arguments, is_fresh, settle
from jaxfuse.fuse import Fused, fuse, take_attributes
from jaxfuse.report import Report

if TYPE_CHECKING:
    from jaxfuse.flax.nnx import NnxStep, ObjectArguments


# What `nnx.jit` takes and `jax.jit` doesn't.
_MODES = "graph", "graph_updates"


def _option(name: str) -> property:
    return property(lambda self: self._options.get(name), doc="As on `nnx.jit`.")


class TrainStep:
    """A function under `train_step`. Call it as you would under `jax.jit` or `nnx.jit`."""

    in_shardings = jax_in_shardings = _option("in_shardings")
    out_shardings = jax_out_shardings = _option("out_shardings")
    static_argnums = _option("static_argnums")
    kwarg_shardings, partial_args = None, ()

    def __init__(self, fun: Callable[..., Any], options: dict[str, Any]) -> None:
        if not callable(fun):
            raise TypeError(f"fun must be callable, but got {fun!r}")
        for name in _MODES:
            check_choice(name, options.get(name), None, False, True)
        take_attributes(self, fun)
        self._fun, self._options = fun, options
        shardings = self._nnx.stated.jit_options(purified=False) if _nnx_is_loaded() else {}
        self._results = _Results()
        self._plain = fuse(self._results.packing(fun, options), **(self._for_fuse | shardings))
        self._plain._programs.state_filter = flax_state
        self._has_in_shardings = options.get("in_shardings") is not None
        self._has_run = False

    @property
    def fun(self) -> Callable[..., Any]:
        """As on `nnx.jit`."""
        return self._fun

    @property
    def jitted_fn(self) -> "TrainStep":
        """Where `nnx.jit` has an inner function that holds the cache, this holds it itself."""
        return self

    @property
    def graph(self) -> bool:
        """As on `nnx.jit`."""
        return self._nnx.mode.graph if _nnx_is_loaded() else self._options.get("graph") is not False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if given := self._with_objects(args, kwargs):
            return self._nnx.run(given)
        args, kwargs = self._settled(args, kwargs)
        result = self._plain(*args, **kwargs)
        self._has_run = True
        return self._nnx.unpacked(result) if self._results.were_packed else result

    def __getstate__(self) -> dict[str, Any]:
        """Pickled without what it has compiled."""
        return {"_fun": self._fun, "_options": self._options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        TrainStep.__init__(self, state["_fun"], state["_options"])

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

        return NnxStep(self._fun, self._for_fuse, *map(self._options.get, _MODES))

    @property
    def _for_fuse(self) -> dict[str, Any]:
        return {name: value for name, value in self._options.items() if name not in _MODES}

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
        found = getattr(self._plain, method)(*args, **kwargs)
        if method == "explain" or not self._results.were_packed:
            return found
        return self._nnx.unpacking(found) if method == "trace" else self._nnx.unpacked(found)


class _Results:
    """NNX objects that a function builds and returns. As pytrees they would share nothing."""

    were_packed = False

    def packing(self, fun: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
        def packed(*args: Any, **kwargs: Any) -> Any:
            result = fun(*args, **kwargs)
            if not _nnx_is_loaded():
                return result
            from jaxfuse.flax.nnx.packing import pack_result

            packed = pack_result(result, options.get("out_shardings"))
            self.were_packed |= packed is not result
            return packed

        return functools.wraps(fun, updated=())(packed)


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
        **fuse_options: Whatever `fuse` or `nnx.jit` takes. Nothing is donated unless you ask.
            `donate=True` donates each `TrainState` that comes back, and every NNX argument.

    Returns:
        A function with `.explain`, `.trace`, `.lower` and the rest, as from `fuse`.

    Notes:
        A sharding for an NNX object is one sharding, an `nnx.StateSharding`, an `nnx.prefix`, or the object
        with a sharding for each leaf. As under `nnx.jit`, a change inside an arbitrary object that a module
        holds isn't seen: assign a new object.

        The step remembers its arguments' Variables, and walks the graph again only after a change. It walks
        on every call if the step returns NNX objects or changes more than the values of Variables, if a
        module holds an array outside a Variable or a Variable holds a ref, or if the only NNX arguments are
        bare Variables or modules that their own children refer to.

        In a linen state, a Python number that the step returns with a fixed dtype, such as the scale of a
        `DynamicScale`, has that dtype from the first call on.
    """
    if fun is None:
        return lambda fun: TrainStep(fun, fuse_options)
    return TrainStep(fun, fuse_options)
