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
from jaxfuse.arguments import format_bytes
from jaxfuse.context import Context, Pass
from jaxfuse.cost.offline import offline_memory
from jaxfuse.donation.aliasing import Donation, StateFilter, plan_donation
from jaxfuse.donation.sharing import SharedBuffers
from jaxfuse.errors import JaxfuseError, MemoryLimitError
from jaxfuse.fitting import Fitting, announce, logger
from jaxfuse.kernels.attention import import_early
from jaxfuse.passes import FuseAttention, TileRows, default_passes
from jaxfuse.passes.settings import are_built_in, as_finders
from jaxfuse.planner.cache import Entry, PlanCache
from jaxfuse.planner.limit import Fit, Measured
from jaxfuse.planner.nearby import Precedent
from jaxfuse.planner.plan import Rewritten, Turn, apply
from jaxfuse.planner.search import Search
from jaxfuse.report import Report, build_report
from jaxfuse.report.donating import with_donation_advice
from jaxfuse.report.in_reach import in_reach

_MOST_PRECEDENTS = 32


@dataclasses.dataclass
class Prepared:
    program: Program
    context: Context
    rewritten: Rewritten
    fit: Fit | None = None
    is_from_cache: bool = False  # Then nobody has asked what the passes declined.
    # What later shapes may start from, and how many such there were to start from itself.
    precedent: Precedent | None = None
    precedents: int = 0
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
        self._has_warned = False
        for each in passes:
            if isinstance(each, FuseAttention):
                import_early(each.backend)
        self.clear()

    def clear(self) -> None:
        self.buffers = SharedBuffers()
        self._precedents: list[Precedent] = []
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
            if (prepared := self.prepare(call)).is_from_cache:
                with meeting.waiting(False):
                    prepared = self._rewrite(call, prepared.context, may_be_cached=False)
        except MemoryLimitError as error:
            if self._memory_limit is not None:
                raise
            # Nobody asked for a limit, and the report is how to learn more.
            return self._advised(error.report, call)
        parts = prepared.program, prepared.rewritten.turns, prepared.context
        others = in_reach(prepared.fit) if prepared.fit else ()
        return self._advised(build_report(call, *parts, others), call)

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
        # A process may lower a step alone, and what all then run must not depend on that.
        is_shared = len({each.process_index for each in devices or ()}) > 1
        own = prepared.get(placement)
        is_stale = own and is_shared and not own.has_run and own.precedents != len(self._precedents)
        if not own or is_stale:
            platform = devices[0].platform if devices else jax.default_backend()
            context = Context(platform, devices, shardings, nested=_jax.is_nested())
            with meeting.waiting(runs and not context.nested):
                own = prepared[placement] = self._rewrite(call, context)
            own.precedents = len(self._precedents)
        if own.precedent and (runs or not is_shared) and len(self._precedents) < _MOST_PRECEDENTS:
            self._precedents.append(own.precedent)
            own.precedent = None
        return own

    def _rewrite(self, call: Call, context: Context, may_be_cached: bool = True) -> Prepared:
        donation = Donation((False,) * len(call.leaves), {})
        if not context.nested:
            donation = plan_donation(call, not finds_nans() and self._donate, self.state_filter)
        own = dict(call.program.compiler_options)  # They win, so every estimate must know them.
        context = dataclasses.replace(
            context, donated=donation.donated, aliases=donation.aliases, compiler_options=own
        )
        start = [Turn("donate", tuple(donation.findings))] if donation.findings else []

        def program_of(rewritten: Rewritten) -> Program:
            options = {} if context.nested else dict(rewritten.plan.compiler_options)
            options.update(() if _jax.is_staged() else call.program.compiler_options)
            aliases = tuple(donation.aliases.items()) if donation.reordered else ()
            return Program(
                rewritten.finished(context), donation.donated, (*options.items(),), aliases
            )

        usual, limit = tuple(as_finders(self._passes)), self._memory_limit
        search = Search(call.program.jaxpr, context, self._strict, start)
        if not usual and limit is None:
            plain = Rewritten(search.jaxpr, search.jaxpr, turns=tuple(start))
            return Prepared(program_of(plain), context, plain)
        defaults = default_passes()
        may_fit = TileRows() in self._passes and all(each in defaults for each in self._passes)
        options = limit, may_fit, self._offload, self.state_filter
        fitting = Fitting(call, search, usual, program_of, *options)
        cache, fit = None, None
        if may_be_cached and not context.nested and are_built_in(usual):
            pinned = self._offload and _jax.gpu_allocator().pinned_bytes
            cache = PlanCache(search.jaxpr, context, usual, limit, fitting.room, pinned)
        entry = cache and cache.read()
        rewritten = cached = entry and _replayed(entry, fitting)
        if not rewritten and cache and (nearby := fitting.after(self._precedents)):
            return Prepared(program_of(nearby), context, nearby)
        if not rewritten or not entry:
            fit = fitting.fit()
            rewritten = fit.rewritten if fit else search.best(usual)
            peak = fit.compiled.peak if fit and isinstance(fit.compiled, Measured) else None
            entry = Entry(rewritten.plan, peak)
            if cache and not search.failed:
                cache.write(entry)
        self._tell(call, entry, fit)
        if not fitting.has_compiled:
            announce(call, rewritten, context)
        precedent = Precedent(rewritten, context, entry.peak) if entry.peak else None
        return Prepared(program_of(rewritten), context, rewritten, fit, bool(cached), precedent)

    def _tell(self, call: Call, entry: Entry, fit: Fit | None) -> None:
        if self._memory_limit is None and entry.peak:
            message = "%s wouldn't fit its device, so it is fitted, to a peak of %s"
            logger.warning(message, call.name, format_bytes(entry.peak))
        if fit and fit.cost and not self._has_warned:
            self._has_warned = True
            logger.warning("%s: %s", call.name, fit.cost)


def _replayed(entry: Entry, fitting: Fitting) -> Rewritten | None:
    """`None` if the entry is stale: it no longer applies, or the compiler now needs more for it."""
    try:
        rewritten = apply(entry.plan, fitting.search.jaxpr, fitting.search.context)
    except Exception:  # The search meets a rewrite's own fault again, and reports it.
        return None
    return rewritten if entry.peak is None or fitting.keeps(rewritten, entry.peak) else None
