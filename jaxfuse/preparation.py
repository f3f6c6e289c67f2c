"""From a traced call to the program that runs: donation, the passes, and the limit."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Sharding

from jaxfuse import _jax
from jaxfuse._jax import meeting
from jaxfuse._jax.dispatch import Call, Program
from jaxfuse.context import Context, Pass
from jaxfuse.cost.offline import offline_memory
from jaxfuse.donation.aliasing import Donation, StateFilter, plan_donation
from jaxfuse.donation.sharing import SharedBuffers
from jaxfuse.errors import JaxfuseError, MemoryLimitError
from jaxfuse.fitting import Fitting, announce
from jaxfuse.passes import default_passes
from jaxfuse.planner.choice import Choice
from jaxfuse.planner.recipes import Recipes
from jaxfuse.report import Report, build_report
from jaxfuse.report.donating import with_donation_advice
from jaxfuse.rewritten import Rewritten


@dataclasses.dataclass
class Prepared:
    program: Program
    rewritten: Rewritten
    context: Context
    choice: Choice | None  # If it was fitted.
    has_run: bool = False
    needed_copies: bool = False  # On its last call.


def finds_nans() -> bool:
    """To find a NaN, jit runs the function again, so nothing may be donated then."""
    return jax.config.jax_debug_nans or jax.config.jax_debug_infs


class Programs:
    """The rewritten programs of one fused function.

    Its dispatchers refer to this and not to the function, which so is in no reference cycle.
    """

    def __init__(
        self,
        passes: Sequence[Pass],
        donate: bool | str,
        memory_limit: Any,
        strict: bool,
        offload: bool,
    ) -> None:
        self._passes, self._donate = passes, donate
        self._memory_limit, self._strict, self._offload = memory_limit, strict, offload
        self.state_filter: StateFilter | None = None  # For a library that knows its own state.
        self.clear()

    def clear(self) -> None:
        self.buffers = SharedBuffers()
        # For each traced jaxpr, what was prepared for each placement of its arguments.
        self._by_placement: Any = _jax.cache_by_jaxpr(lambda jaxpr: {})

    def run(self, call: Call, shares_buffers: bool = False) -> tuple[Any, Any]:
        prepared, leaves = self.prepare(call, runs=True), call.leaves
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
                    self.buffers.watch(prepared.program, prepared.context.in_shardings, several)
                leaves = self.buffers.separated(leaves, prepared.program.donated)
                prepared.needed_copies = any(map(operator.is_not, leaves, call.leaves))
            prepared.has_run = True
        result, fast_path = call.run(prepared.program, leaves)
        # The fast path would repeat the call without its copies.
        return result, None if prepared.needed_copies else fast_path

    def explain(self, call: Call) -> Report:
        try:
            prepared = self.prepare(call)
        except MemoryLimitError as error:
            if self._memory_limit is not None:
                raise
            # Nobody asked for a limit, and the report is how to learn more.
            return self._advised(error.report, call)
        in_reach = prepared.choice.in_reach() if prepared.choice else ()
        parts = prepared.program, prepared.rewritten, prepared.context
        return self._advised(build_report(call, *parts, in_reach), call)

    def _advised(self, report: Report, call: Call) -> Report:
        if self._donate or _jax.is_nested():
            return report
        donated = zip(plan_donation(call, True, self.state_filter).donated, call.program.donated)
        state = [at for at, (could_be, is_) in enumerate(donated) if could_be and not is_]
        return with_donation_advice(report, call, state)

    def prepare(self, call: Call, runs: bool = False) -> Prepared:
        """Only a call that `runs` may wait for other processes, since they must make it too."""
        devices = tuple(jax.devices()) if jax.device_count() == 1 else None
        shardings: tuple[Sharding | None, ...] = (None,) * len(call.leaves)
        if not _jax.is_nested():
            devices = call.devices()
            shardings = tuple(s if s and s.num_devices > 1 else None for s in call.in_shardings)
        checkers = finds_nans(), jax.config.jax_debug_key_reuse
        placement = devices, shardings, _jax.is_nested(), _jax.is_staged(), checkers
        prepared = self._by_placement(call.program.jaxpr)
        if placement not in prepared:
            platform = devices[0].platform if devices else jax.default_backend()
            context = Context(platform, devices, shardings, nested=_jax.is_nested())
            with meeting.waiting(runs and not context.nested):
                prepared[placement] = self._rewrite(call, context)
        return prepared[placement]

    def _rewrite(self, call: Call, context: Context) -> Prepared:
        donation = Donation((False,) * len(call.leaves), {})
        if not context.nested:
            donation = plan_donation(call, not finds_nans() and self._donate, self.state_filter)
        own = dict(call.program.compiler_options)  # They win, so every estimate must know them.
        context = dataclasses.replace(
            context, donated=donation.donated, aliases=donation.aliases, compiler_options=own
        )
        start = Rewritten(call.program.jaxpr)
        if donation.findings:
            start = start.noting("donate", donation.findings)

        def program_of(rewritten: Rewritten) -> Program:
            options = {} if context.nested else dict(rewritten.compiler_options)
            options.update(() if _jax.is_staged() else call.program.compiler_options)
            aliases = tuple(donation.aliases.items()) if donation.reordered else ()
            return Program(rewritten.jaxpr, donation.donated, (*options.items(),), aliases)

        recipes = Recipes(start, self._passes, context, self._strict)
        fitting = Fitting(call, recipes, program_of, self._offload, self.state_filter)
        choice = None
        if self._memory_limit is not None:
            choice = fitting.to_limit(self._memory_limit)
        elif tuple(self._passes) == default_passes():
            choice = fitting.to_device()
        rewritten = choice.rewritten if choice else recipes.rewrite(recipes.usual)
        if not choice and not fitting.has_compiled:
            announce(call, rewritten, context)
        return Prepared(program_of(rewritten), rewritten, context, choice)
