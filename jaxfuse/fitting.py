"""Keeping a call to its `memory_limit`, or to the size of its device."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxfuse import _jax
from jaxfuse._jax.dispatch import Call, Program
from jaxfuse.arguments import format_bytes
from jaxfuse.context import Context, Finding
from jaxfuse.cost.compiled import host_bytes, peak_bytes
from jaxfuse.cost.compiling import Refusal, compile_or_refusal, spans_processes
from jaxfuse.donation.aliasing import StateFilter, plan_donation
from jaxfuse.errors import JaxfuseError, MemoryLimitError
from jaxfuse.passes.settings import shrinker_for
from jaxfuse.planner.capacity import Room, less_headroom, room_on
from jaxfuse.planner.limit import Fit, Fitter, Measured
from jaxfuse.planner.nearby import Precedent, from_nearest
from jaxfuse.planner.plan import Rewritten
from jaxfuse.planner.search import Search
from jaxfuse.report import build_report
from jaxfuse.report.advice import Advice
from jaxfuse.transforms.actions import Finder

logger = logging.getLogger("jaxfuse")

# A step that is estimated to take less than this part of its device is sure to fit.
_FAR_BELOW = 0.4
# A limit that takes so many times as long is worth a word. The one to name instead has room to spare.
_SLOW, _SPARE = 3, 1.1


@dataclasses.dataclass
class Fitting:
    """`program_of` makes a rewritten step into what `jit` compiles.

    Attributes:
        limit: A number, "auto" or "least". With `None` the step is fitted if it `keeps_to_device`.
    """

    call: Call
    search: Search
    usual: tuple[Finder, ...]
    program_of: Callable[[Rewritten], Program]
    limit: Any
    keeps_to_device: bool
    offload: bool
    state_filter: StateFilter | None
    has_compiled: bool = False

    @functools.cached_property
    def room(self) -> Room | None:
        """What the devices can give, if that matters and can be told."""
        context = self.search.context
        matters = self.limit == "auto" or (self.limit is None and self.keeps_to_device)
        return room_on(context.devices or ()) if matters and not context.nested else None

    def fit(self) -> Fit | None:
        """`None` if there is no limit, and the step fits as it is or that can't be told."""
        name, context, limit = self.call.name, self.search.context, self.limit
        if limit is None:
            return self._to_device(self.room) if self.room and not self.search.obstacle else None
        if context.nested:
            raise JaxfuseError(
                f"memory_limit bounds a whole compiled program, but {name} is called under "
                "another transformation. Put fuse(memory_limit=...) around the outermost function, "
                "as in fuse(jax.pmap(step), memory_limit=...)."
            )
        shapes = (getattr(aval, "shape", ()) for aval in self.call.in_avals)
        if any(jax.export.is_symbolic_dim(length) for shape in shapes for length in shape):
            raise JaxfuseError(
                f"memory_limit needs known sizes, but the arguments of {name} have symbolic "
                "shapes. Give concrete shapes, or leave memory_limit out."
            )
        if limit == "least":
            return self._found(self._fitter().least(), "any memory")
        if limit != "auto":
            fit = self._found(self._fitter().within(limit), f"memory_limit={format_bytes(limit)}")
            return _with_its_cost(fit)
        if not self.room:
            raise JaxfuseError(
                'memory_limit="auto" needs a device that reports its size, and this '
                f"{context.platform} device doesn't. Give a number, such as "
                'memory_limit="16GiB", or "least".'
            )
        return self._in_pool(self._fitter(), self.room, less_headroom(self.room.most))

    def after(self, precedents: Sequence[Precedent]) -> Rewritten | None:
        """The plan of the nearest shapes, if it keeps the limit on these."""
        limit = math.inf if self.limit == "least" else self.limit
        if self.room:
            limit = less_headroom(self.room.pool)
        if not precedents or not isinstance(limit, int | float) or self.search.obstacle:
            return None
        try:
            rewritten = from_nearest(precedents, self.search, limit)
        except Exception:  # A site is gone. The search meets a rewrite's own fault again.
            return None
        if not rewritten or not self.keeps(rewritten, limit):
            return None
        message = "the plan of the nearest shapes keeps the limit, after 1 compilation"
        return rewritten.opening("memory_limit", [Finding("applied", message)])

    def keeps(self, rewritten: Rewritten, limit: float) -> bool:
        return (
            not isinstance(found := self._compile(rewritten), Refusal)
            and peak_bytes(found) <= limit
        )

    def _to_device(self, room: Room) -> Fit | None:
        if self.search.estimate(self.search.best(self.usual)).peak_bytes < _FAR_BELOW * room.most:
            return None
        if (fitter := self._fitter()).fits_as_it_is(less_headroom(room.most)):
            return None
        fit = self._in_pool(fitter, room, room.most)  # It may run without headroom, as under jit.
        return None if fit.settings == fit.shrinker.usual else fit

    def _in_pool(self, fitter: Fitter, room: Room, last_resort: int) -> Fit:
        """The pool is sure to be there. What lies beyond it, others may have taken."""
        fit = fitter.within(less_headroom(room.pool), last_resort)
        return _with_its_cost(
            self._found(fit, f"the {format_bytes(last_resort)} that its device can give")
        )

    def _fitter(self) -> Fitter:
        return Fitter(shrinker_for(self.search, self.usual, self.offload), self._compile)

    def _compile(self, rewritten: Rewritten) -> jax.stages.Compiled | Refusal:
        announce(self.call, rewritten, self.search.context)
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

    def _found(self, fit: Fit, room: str) -> Fit:
        if not fit.is_missed:
            return fit
        call, verdict = self.call, f"The step doesn't fit in {room}."
        donatable = plan_donation(call, True, self.state_filter).donated
        state = {at for at, each in enumerate(donatable) if each}
        offloading = None if self.offload else shrinker_for(self.search, self.usual, offload=True)
        turns = fit.rewritten.noting([Finding("declined", verdict)]).turns
        raise MemoryLimitError(
            f"{verdict} {Advice(fit, call.input_names, state, offloading).text()}",
            least_peak=fit.compiled.peak if isinstance(fit.compiled, Measured) else None,
            report=build_report(call, self.program_of(fit.rewritten), turns, self.search.context),
        )


def _with_its_cost(fit: Fit) -> Fit:
    shrinker, usual = fit.shrinker, fit.shrinker.seconds(fit.shrinker.usual)
    if (seconds := shrinker.seconds(fit.settings)) <= _SLOW * usual:
        return fit
    nearest = fit.peak_of(shrinker.smallest_in(_SLOW * usual, fit.settings))
    if nearest <= fit.peak_of(fit.settings):
        return fit
    cost = (
        f"this limit takes {seconds / usual:.1f}x the time, and "
        f'memory_limit="{format_bytes(_SPARE * nearest)}" under {_SLOW}x (estimated)'
    )
    rewritten = fit.rewritten.noting([Finding("declined", cost)])
    return dataclasses.replace(fit, rewritten=rewritten, cost=cost)


def _unless_it_pins_too_much(compiled: jax.stages.Compiled) -> jax.stages.Compiled | Refusal:
    needed, most = host_bytes(compiled), _jax.gpu_allocator().pinned_bytes
    if needed <= most:
        return compiled
    return Refusal(f"it needs {format_bytes(needed)} of pinned memory, of {format_bytes(most)}")


def announce(call: Call, rewritten: Rewritten, context: Context) -> None:
    applied = ", ".join(rewritten.passes_that("applied")) or "no rewrite"
    logger.info("compiling %s for %s with %s", call.name, context.platform, applied)
