"""The decorator: trace, run the passes, and hand over to `jax.jit`."""

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any, Literal, overload

import jax

from jaxfuse import _jax
from jaxfuse._jax import dispatch
from jaxfuse.arguments import check_choice
from jaxfuse.context import Pass
from jaxfuse.donation.aliasing import StateFilter
from jaxfuse.donation.sharing import Pattern
from jaxfuse.passes import default_passes
from jaxfuse.planner.sizes import parse_limit
from jaxfuse.preparation import Prepared, Programs, finds_nans
from jaxfuse.report import Report

_MOST_PATTERNS = 128


def take_attributes(wrapper: Any, fun: Callable[..., Any]) -> None:
    """Gives `wrapper` the name, the docstring and the attributes of `fun`, but keeps its methods."""
    own = getattr(fun, "__dict__", {})
    vars(wrapper).update({name: own[name] for name in own if not hasattr(type(wrapper), name)})
    functools.update_wrapper(wrapper, fun, updated=())


class Fused:
    """A function under `fuse`. Call it as you would the jitted function."""

    def __init__(self, fun: Callable[..., Any], **options: Any) -> None:
        take_attributes(self, fun)
        self._fun, self._options, self._donate = fun, dict(options), options["donate"]
        passes, donate, limit, strict = map(
            options.pop, ("passes", "donate", "memory_limit", "strict")
        )
        # The first release pickled no `offload`.
        self._programs = Programs(passes, donate, limit, strict, options.pop("offload", False))
        self._jit = dispatch.jit(fun, **options)
        self._forget_calls()

    def _forget_calls(self) -> None:
        self._dispatch = self._jit.dispatcher(self._programs.run)
        # Whether sharing matters depends on the signature too, so each pattern has its own cache.
        self._by_pattern: dict[Pattern, dispatch.Dispatcher] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._donate or jax.config.jax_disable_jit:
            return self._dispatch(*args, **kwargs)
        # A dispatcher's cache doesn't know of `debug_nans`, and may hold a program that donates.
        if finds_nans():
            return self._programs.run(self._jit.call(args, kwargs))[0]
        buffers = self._programs.buffers
        pattern = buffers.pattern(jax.tree.leaves((args, kwargs)))
        try:
            result = (self._dispatch_for(pattern) if pattern else self._dispatch)(*args, **kwargs)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not _jax.is_shared_donation(error):  # On one device the runtime finds the rest.
                raise
            result, _ = self._programs.run(self._jit.call(args, kwargs), shares_buffers=True)
        if buffers.shard_types and not _jax.is_nested():
            buffers.returned(result)
        return result

    def _dispatch_for(self, pattern: Pattern) -> dispatch.Dispatcher:
        if pattern not in self._by_pattern:
            if len(self._by_pattern) == _MOST_PATTERNS:
                self._by_pattern.clear()
            careful = functools.partial(self._programs.run, shares_buffers=True)
            self._by_pattern[pattern] = self._jit.dispatcher(careful)
        return self._by_pattern[pattern]

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        try:
            return f"<Fused of {self._fun!r}>"
        except Exception:  # As for `jit`: an error message must not fail on a broken `__repr__`.
            return "<Fused>"

    def __deepcopy__(self, memo: Any) -> "Fused":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickled without what it has compiled."""
        state = {"_state_filter": self._programs.state_filter}
        return functools.partial(Fused, **self._options), (self._fun,), state

    def __setstate__(self, state: dict[str, StateFilter | None]) -> None:
        self._programs.state_filter = state["_state_filter"]

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """As on `jax.jit`. Its `.jaxpr` is the rewritten program."""
        call = self._jit.call(args, kwargs)
        return call.trace(self._programs.prepare(call).program)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As on `jax.jit`."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """As on `jax.jit`."""
        return self._jit.jitted.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        """As on `jax.jit`: the next call traces, rewrites and compiles again."""
        self._jit.jitted.clear_cache()
        self._programs.clear()
        self._forget_calls()

    def _cache_size(self) -> int:
        return sum(each._cache_size() for each in (self._dispatch, *self._by_pattern.values()))

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """Compiles the step as `jit` and as `fuse` would, and reports the difference.

        It takes arrays or shapes, and runs and donates nothing.
        """
        return self._programs.explain(self._jit.call(args, kwargs))

    def _prepared_for(self, args: tuple[Any, ...]) -> Prepared:
        return self._programs.prepare(self._jit.call(args, {}))


@overload
def fuse(fun: Callable[..., Any], /, **options: Any) -> Fused: ...
@overload
def fuse(fun: None = None, /, **options: Any) -> Callable[[Callable[..., Any]], Fused]: ...
def fuse(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    passes: Iterable[Pass] | None = None,
    donate: bool | Literal["all"] = False,
    memory_limit: int | str | None = None,
    offload: bool = False,
    strict: bool = False,
    **jit_options: Any,
) -> Any:
    """`jax.jit`, with the step rewritten to take less time and memory.

    Args:
        fun: The function. Leave it out to get a decorator with the other arguments.
        passes: The passes to run, in order. `None` is `default_passes()`, `()` is plain `jit`.
        donate: `True` donates the state: each argument, or part of one, that comes back with the
            same structure and types and depends on itself. `"all"` adds every other input whose
            buffer an output can take. The default never deletes a caller's array.
        memory_limit: Peak bytes for each device: an int, a size such as `"16GiB"`, `"auto"` for
            what the device can give, or `"least"` for as little as can be reached. The step is tiled
            and recomputed until its compiled peak fits. With `None` and the default passes, a step
            that wouldn't fit its device is treated as with `"auto"`.
        offload: Whether a limit may keep stored activations in pinned host memory.
        strict: Whether a pass that fails raises `JaxfuseError`. Otherwise it is left out, with a
            `JaxfuseWarning`.
        **jit_options: Whatever `jax.jit` takes. These win over what the passes ask for.

    Returns:
        A function with `.trace`, `.lower`, `.eval_shape` and `.clear_cache` as on `jax.jit`, and
        `.explain`, which takes the same arguments and returns a `Report`.

    Notes:
        In finding the state, the largest match wins. Beside other state, a bare array counts only if the
        result is an update of it: added to, scaled, selected, written into, or for a key split.

        On one device each donated leaf gets its own buffer back. On several, and in steps with effects, XLA
        pairs equal shapes in order. So a step with effects keeps a leaf whose type is returned both on the
        host and on the device, unless all shardings are stated.

        After a signature's first call on one device, XLA is left to find two donated arrays on one buffer, or
        one that the step also closes over. It logs an error, and the call is repeated with a copy. What
        `.lower(...).compile()` returns is JAX's own, and copies nothing.
    """
    chosen = _checked_passes(passes)
    check_choice("donate", donate, False, True, "all")
    check_choice("strict", strict, False, True)
    check_choice("offload", offload, False, True)
    limit = parse_limit(memory_limit)

    def decorate(fun: Callable[..., Any]) -> Fused:
        if not callable(fun):
            raise TypeError(f"fun must be callable, but got {fun!r}")
        own = {"passes": chosen, "donate": donate, "memory_limit": limit, "offload": offload}
        return Fused(fun, **own, strict=strict, **jit_options)

    return decorate if fun is None else decorate(fun)


def _checked_passes(passes: Iterable[Pass] | None) -> tuple[Pass, ...]:
    if passes is None:
        return default_passes()
    if isinstance(passes, str) or not isinstance(passes, Iterable):
        raise TypeError(f"passes must be a list of passes, but got {passes!r}")
    chosen = tuple(passes)
    for each in chosen:
        if isinstance(each, type):
            raise TypeError(f"passes holds the class {each.__name__}: write {each.__name__}()")
        if not isinstance(each, Pass):
            raise TypeError(f"passes holds {each!r}, which has no method run(jaxpr, context)")
    return chosen
