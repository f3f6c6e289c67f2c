"""The decorator: trace, run the passes, and hand over to `jax.jit`."""

import dataclasses
import functools
import logging
import types
from collections.abc import Callable, Iterable
from typing import Any, Literal, overload

import jax

from jaxfuse import compat
from jaxfuse.arguments import check_choice
from jaxfuse.context import Context, Pass
from jaxfuse.donation import Donation, plan_donation, without_shared_buffers
from jaxfuse.passes import default_passes
from jaxfuse.pipeline import Rewritten, run_passes
from jaxfuse.report import Report, build_report

logger = logging.getLogger("jaxfuse")


@dataclasses.dataclass(frozen=True)
class _Prepared:
    program: compat.Program
    rewritten: Rewritten
    context: Context


class Fused:
    """A function under `fuse`. Call it as you would the jitted function."""

    def __init__(
        self,
        fun: Callable[..., Any],
        passes: tuple[Pass, ...],
        donate: bool | str,
        memory_limit: int | str | None,
        strict: bool,
        jit_options: dict[str, Any],
    ) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._passes, self._donate = passes, donate
        self._memory_limit, self._strict = memory_limit, strict
        self._jitted = jax.jit(fun, **jit_options)
        self._dispatch = compat.dispatcher(self._jitted, self._run)
        # For each traced jaxpr, what was prepared for each placement of its arguments.
        self._by_placement = compat.cache_by_jaxpr(lambda jaxpr: {})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._dispatch(*args, **kwargs)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            # The runtime refuses a donated buffer that is passed twice, before it runs anything.
            if not (self._donate and compat.is_shared_donation(error)):
                raise
        result, _ = self._run(compat.Call(self._jitted, args, kwargs))
        return result

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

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
        return build_report(call, prepared.program, prepared.rewritten.findings, prepared.context)

    def _run(self, call: compat.Call) -> tuple[Any, Any]:
        program, leaves = self._prepare(call).program, call.leaves
        if self._donate and any(program.donated):
            leaves = without_shared_buffers(leaves, program.donated)
        return call.run(program, leaves)

    def _prepare(self, call: compat.Call) -> _Prepared:
        if compat.is_nested():
            only_device = tuple(jax.devices()) if jax.device_count() == 1 else None
            devices, shardings = only_device, (None,) * len(call.leaves)
        else:
            devices = call.devices()
            shardings = tuple(s if s and s.num_devices > 1 else None for s in call.in_shardings)
        placement = devices, shardings, compat.is_nested(), compat.is_staged()
        prepared = self._by_placement(call.program.jaxpr)
        if placement not in prepared:
            platform = devices[0].platform if devices else jax.default_backend()
            prepared[placement] = self._rewrite(call, Context(platform, devices, shardings))
        return prepared[placement]

    def _rewrite(self, call: compat.Call, context: Context) -> _Prepared:
        nested, original = compat.is_nested(), call.program
        if nested:
            donation = Donation((False,) * len(original.donated), {})
        else:
            # To find a NaN, jit runs the function again, so it donates nothing then.
            donation = plan_donation(call, not jax.config.jax_debug_nans and self._donate)
        context = dataclasses.replace(context, donated=donation.donated, aliases=donation.aliases)

        def program_of(rewritten: Rewritten) -> compat.Program:
            options = {} if nested else dict(rewritten.compiler_options)
            options.update(() if compat.is_staged() else original.compiler_options)
            aliases = tuple(donation.aliases.items()) if donation.reordered else ()
            return compat.Program(
                rewritten.jaxpr, donation.donated, tuple(options.items()), aliases
            )

        start = Rewritten(original.jaxpr)
        if donation.findings:
            start = start.noting("donate", donation.findings)
        rewritten = run_passes(start, self._passes, context, self._strict)
        acted = [
            name for name, found in rewritten.findings if any(f.kind == "applied" for f in found)
        ]
        logger.info(
            "%s on %s: applied %s", call.name, context.platform, ", ".join(acted) or "nothing"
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

    def decorate(fun: Callable[..., Any]) -> Fused:
        if not callable(fun):
            raise TypeError(f"fun must be callable, but got {fun!r}")
        return Fused(fun, chosen, donate, memory_limit, strict, jit_options)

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
