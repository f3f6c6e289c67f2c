"""Keeping a call to its `memory_limit`, or to the size of its device."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import jax

from jaxfuse import _jax
from jaxfuse._jax.dispatch import Call, Program
from jaxfuse.arguments import format_bytes
from jaxfuse.context import Context, Finding
from jaxfuse.cost.compiled import host_bytes
from jaxfuse.cost.compiling import Refusal, compile_or_refusal, spans_processes
from jaxfuse.donation.aliasing import StateFilter, plan_donation
from jaxfuse.errors import JaxfuseError, MemoryLimitError
from jaxfuse.ir.limits import out_of_reach
from jaxfuse.planner.advice import Advice
from jaxfuse.planner.capacity import Room, less_headroom, room_on
from jaxfuse.planner.choice import Choice, Measured
from jaxfuse.planner.limit import Fitter, Miss
from jaxfuse.planner.recipes import Recipes
from jaxfuse.planner.shrinking import Shrinker
from jaxfuse.report import build_report
from jaxfuse.rewritten import Rewritten

logger = logging.getLogger("jaxfuse")

# A step that is estimated to take less than this part of its device is sure to fit.
_FAR_BELOW = 0.4


@dataclasses.dataclass
class Fitting:
    """`program_of` makes a candidate into what `jit` compiles."""

    call: Call
    recipes: Recipes
    program_of: Callable[[Rewritten], Program]
    offload: bool
    state_filter: StateFilter | None
    has_compiled: bool = False

    def to_limit(self, limit: Any) -> Choice:
        name = self.call.name
        if self._context.nested:
            raise JaxfuseError(
                f"memory_limit bounds a whole compiled program, but {name} is called under "
                "another transformation. Put fuse(memory_limit=...) around the outermost function."
            )
        if self._has_symbolic_shapes:
            raise JaxfuseError(
                f"memory_limit needs known sizes, but the arguments of {name} have symbolic "
                "shapes. Give concrete shapes, or leave memory_limit out."
            )
        if limit == "least":
            return self._found(self._fitter().least(), "any memory")
        if limit != "auto":
            return self._found(self._fitter().within(limit), f"memory_limit={format_bytes(limit)}")
        if not (room := room_on(self._context.devices or ())):
            raise JaxfuseError(
                'memory_limit="auto" needs a device that reports its size, and this '
                f"{self._context.platform} device doesn't. Give a number, such as "
                'memory_limit="16GiB", or "least".'
            )
        return self._in_pool(self._fitter(), room, less_headroom(room.most))

    def to_device(self) -> Choice | None:
        """`None` if the step fits as it is, or if that can't be told."""
        recipes, context = self.recipes, self._context
        if context.nested or not (room := room_on(context.devices or ())):
            return None
        if self._has_symbolic_shapes or out_of_reach(recipes.start.jaxpr):
            return None
        if recipes.estimate(recipes.usual).peak_bytes < _FAR_BELOW * room.most:
            return None
        if (fitter := self._fitter()).fits_as_it_is(less_headroom(room.most)):
            return None
        choice = self._in_pool(
            fitter, room, room.most
        )  # It may run without headroom, as under jit.
        if choice.recipe == recipes.usual:
            return None
        outcome = choice.rewritten.findings[-1][1][0].message
        logger.warning("%s wouldn't fit its device, so it is fitted: %s", self.call.name, outcome)
        return choice

    def _in_pool(self, fitter: Fitter, room: Room, last_resort: int) -> Choice:
        """The pool is sure to be there. What lies beyond it, others may have taken."""
        found = fitter.within(less_headroom(room.pool))
        least = found.least if isinstance(found, Miss) else None
        if isinstance(least, Measured) and least.peak <= last_resort:
            found = fitter.within(last_resort)
        return self._found(found, f"the {format_bytes(last_resort)} that its device can give")

    @property
    def _context(self) -> Context:
        return self.recipes.context

    @property
    def _has_symbolic_shapes(self) -> bool:
        shapes = (getattr(aval, "shape", ()) for aval in self.call.in_avals)
        return any(jax.export.is_symbolic_dim(length) for shape in shapes for length in shape)

    def _fitter(self) -> Fitter:
        def compile_(rewritten: Rewritten) -> Any:
            announce(self.call, rewritten, self._context)
            self.has_compiled = True
            compiled = compile_or_refusal(self.call, self.program_of(rewritten))
            if not isinstance(compiled, Refusal):
                return _unless_it_pins_too_much(compiled) if self.offload else compiled
            if spans_processes(self.call):
                raise JaxfuseError(
                    f"The compiler ran out of memory on {self.call.name} in process "
                    f"{jax.process_index()}. The others may not have, so it can't go on to a smaller "
                    f"program alone. Give all a lower memory_limit. It said: {compiled.message}"
                )
            return compiled

        return Fitter(Shrinker(self.recipes, self.offload), compile_)

    def _found(self, found: Choice | Miss, room: str) -> Choice:
        if isinstance(found, Choice):
            return found
        call, rewritten = self.call, found.smallest.rewritten
        donatable = plan_donation(call, True, self.state_filter).donated
        state = {at for at, each in enumerate(donatable) if each}
        advice = Advice(found, call.input_names, state, self.offload).text()
        verdict = f"The step doesn't fit in {room}."
        rewritten = rewritten.noting("memory_limit", [Finding("declined", verdict)])
        raise MemoryLimitError(
            f"{verdict} {advice}",
            least_peak=found.least.peak if isinstance(found.least, Measured) else None,
            report=build_report(call, self.program_of(rewritten), rewritten, self._context),
        )


def _unless_it_pins_too_much(compiled: jax.stages.Compiled) -> jax.stages.Compiled | Refusal:
    needed, most = host_bytes(compiled), _jax.gpu_allocator().pinned_bytes
    if needed <= most:
        return compiled
    return Refusal(f"it needs {format_bytes(needed)} of pinned memory, of {format_bytes(most)}")


def announce(call: Call, rewritten: Rewritten, context: Context) -> None:
    applied = ", ".join(rewritten.passes_that("applied")) or "no rewrite"
    logger.info("compiling %s for %s with %s", call.name, context.platform, applied)
