"""The decorator: trace, run the passes, and hand over to `jax.jit`."""

import dataclasses
import functools
import logging
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any, Literal, overload

import jax
from jax.sharding import Sharding

from jaxfuse import compat
from jaxfuse.arguments import check_choice
from jaxfuse.context import Context, Pass
from jaxfuse.donation import Donation, StateFilter, plan_donation
from jaxfuse.errors import JaxfuseError
from jaxfuse.memory_limit import Ladder, device_memory, fit, parse_limit
from jaxfuse.offline import offline_memory
from jaxfuse.passes import default_passes
from jaxfuse.pipeline import Rewritten, run_passes
from jaxfuse.report import Report, build_report
from jaxfuse.report.compiling import compile_or_refusal
from jaxfuse.sharing import SharedBuffers

logger = logging.getLogger("jaxfuse")


@dataclasses.dataclass
class _Prepared:
    program: compat.Program
    rewritten: Rewritten
    context: Context
    has_run: bool = False
    needed_copies: bool = False  # On its last call.


def _finds_nans() -> bool:
    """To find a NaN, jit runs the function again, so nothing may be donated then."""
    return jax.config.jax_debug_nans or jax.config.jax_debug_infs


class Fused:
    """A function under `fuse`. Call it as you would the jitted function."""

    def __init__(self, fun: Callable[..., Any], **options: Any) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._options = fun, dict(options)
        self._passes, self._donate = options.pop("passes"), options.pop("donate")
        self._memory_limit, self._strict = options.pop("memory_limit"), options.pop("strict")
        self._state_filter: StateFilter | None = None  # For a library that knows its own state.
        self._buffers = SharedBuffers()
        self._jitted = jax.jit(fun, **options)
        self._dispatch = compat.dispatcher(self._jitted, self._run)
        # Whether sharing matters depends on the signature too, so each pattern has its own cache.
        careful = functools.partial(self._run, shares_buffers=True)
        self._dispatch_for = functools.lru_cache(lambda _: compat.dispatcher(self._jitted, careful))
        # For each traced jaxpr, what was prepared for each placement of its arguments.
        self._by_placement: Any = compat.cache_by_jaxpr(lambda jaxpr: {})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._donate or jax.config.jax_disable_jit:
            return self._dispatch(*args, **kwargs)
        # A dispatcher's cache doesn't know of `debug_nans`, and may hold a program that donates.
        if _finds_nans():
            return self._run(compat.Call(self._jitted, args, kwargs))[0]
        pattern = self._buffers.pattern(jax.tree.leaves((args, kwargs)))
        try:
            result = (self._dispatch_for(pattern) if pattern else self._dispatch)(*args, **kwargs)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not compat.is_shared_donation(error):  # On one device the runtime finds the rest.
                raise
            result, _ = self._run(compat.Call(self._jitted, args, kwargs), shares_buffers=True)
        if self._buffers.shard_types and not compat.is_nested():
            self._buffers.returned(result)
        return result

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __deepcopy__(self, memo: Any) -> "Fused":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickled without what it has compiled."""
        state = {"_state_filter": self._state_filter}
        return functools.partial(Fused, **self._options), (self._fun,), state

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """As on `jax.jit`. Its `.jaxpr` is the rewritten program."""
        call = compat.Call(self._jitted, args, kwargs)
        return call.trace(self._prepare(call).program)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As on `jax.jit`."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """As on `jax.jit`."""
        return self._jitted.eval_shape(*args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """Compiles the step as `jit` and as `fuse` would, and reports the difference.

        It takes arrays or shapes, and runs and donates nothing.
        """
        call = compat.Call(self._jitted, args, kwargs)
        prepared = self._prepare(call)
        return build_report(call, prepared.program, prepared.rewritten, prepared.context)

    def _run(self, call: compat.Call, shares_buffers: bool = False) -> tuple[Any, Any]:
        prepared, leaves = self._prepare(call), call.leaves
        # A step with effects comes through here on every call, so only its first one is checked.
        if shares_buffers or prepared.needed_copies or not prepared.has_run:
            if any(map(offline_memory, prepared.context.devices or ())):
                raise JaxfuseError(
                    f"{call.name} can't run on offline_devices, which only compile. "
                    "Use .explain(...) or .lower(...).compile() on them."
                )
            if self._donate and any(prepared.program.donated):
                if not prepared.has_run:
                    several = len(prepared.context.devices or ()) != 1
                    self._buffers.watch(prepared.program, prepared.context.in_shardings, several)
                leaves = self._buffers.separated(leaves, prepared.program.donated)
                prepared.needed_copies = any(map(operator.is_not, leaves, call.leaves))
            prepared.has_run = True
        result, fast_path = call.run(prepared.program, leaves)
        # The fast path would repeat the call without its copies.
        return result, compat.NO_FAST_PATH if prepared.needed_copies else fast_path

    def _prepared_for(self, args: tuple[Any, ...]) -> _Prepared:
        return self._prepare(compat.Call(self._jitted, args, {}))

    def _prepare(self, call: compat.Call) -> _Prepared:
        devices = tuple(jax.devices()) if jax.device_count() == 1 else None
        shardings: tuple[Sharding | None, ...] = (None,) * len(call.leaves)
        if not compat.is_nested():
            devices = call.devices()
            shardings = tuple(s if s and s.num_devices > 1 else None for s in call.in_shardings)
        placement = devices, shardings, compat.is_nested(), compat.is_staged(), _finds_nans()
        prepared = self._by_placement(call.program.jaxpr)
        if placement not in prepared:
            platform = devices[0].platform if devices else jax.default_backend()
            context = Context(platform, devices, shardings, nested=compat.is_nested())
            prepared[placement] = self._rewrite(call, context)
        return prepared[placement]

    def _rewrite(self, call: compat.Call, context: Context) -> _Prepared:
        donation = Donation((False,) * len(call.leaves), {})
        if not context.nested:
            donation = plan_donation(call, not _finds_nans() and self._donate, self._state_filter)
        context = dataclasses.replace(context, donated=donation.donated, aliases=donation.aliases)
        start = Rewritten(call.program.jaxpr)
        if donation.findings:
            start = start.noting("donate", donation.findings)
        run = functools.partial(run_passes, context=context, strict=self._strict)

        def program_of(rewritten: Rewritten) -> compat.Program:
            options = {} if context.nested else dict(rewritten.compiler_options)
            options.update(() if compat.is_staged() else call.program.compiler_options)
            aliases = tuple(donation.aliases.items()) if donation.reordered else ()
            return compat.Program(rewritten.jaxpr, donation.donated, (*options.items(),), aliases)

        def announced(rewritten: Rewritten) -> Rewritten:
            applied = ", ".join(rewritten.passes_that("applied")) or "no rewrite"
            logger.info("compiling %s for %s with %s", call.name, context.platform, applied)
            return rewritten

        if self._memory_limit is None:
            rewritten = announced(run(start, self._passes))
        elif context.nested:
            raise JaxfuseError(
                f"memory_limit bounds a whole compiled program, but {call.name} is called under "
                "another transformation. Put fuse(memory_limit=...) around the outermost function."
            )
        elif any(compat.is_symbolic_dim(d) for a in call.in_avals for d in getattr(a, "shape", ())):
            raise JaxfuseError(
                f"memory_limit needs known sizes, but the arguments of {call.name} have symbolic "
                "shapes. Give concrete shapes, or leave memory_limit out."
            )
        else:
            limit = self._memory_limit
            rewritten = fit(
                Ladder(start, self._passes, run, context.platform),
                limit if isinstance(limit, int) else device_memory(context),
                lambda each: compile_or_refusal(call, program_of(announced(each))),
                call.input_names,
                len(context.devices or ()) or 1,
            )
        return _Prepared(program_of(rewritten), rewritten, context)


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
        memory_limit: Peak bytes for each device: an int, a size such as `"16GiB"`, or `"auto"` for
            what the device has. The step is tiled and recomputed until its compiled peak fits.
        strict: Whether a pass that fails raises `JaxfuseError`. Otherwise it is left out, with a
            `JaxfuseWarning`.
        **jit_options: Whatever `jax.jit` takes. These win over what the passes ask for.

    Returns:
        A function with `.trace`, `.lower` and `.eval_shape` as on `jax.jit`, and `.explain`,
        which takes the same arguments and returns a `Report`.
    """
    chosen = _checked_passes(passes)
    check_choice("donate", donate, False, True, "all")
    check_choice("strict", strict, False, True)
    limit = parse_limit(memory_limit)

    def decorate(fun: Callable[..., Any]) -> Fused:
        if not callable(fun):
            raise TypeError(f"fun must be callable, but got {fun!r}")
        return Fused(
            fun, passes=chosen, donate=donate, memory_limit=limit, strict=strict, **jit_options
        )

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
