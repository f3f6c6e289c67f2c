"""Compiling candidates until one fits. Each compilation corrects the estimates for the next."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import jax
from tqdm import tqdm

from jaxfuse.arguments import format_bytes, format_flops
from jaxfuse.context import Finding
from jaxfuse.errors import MemoryLimitError
from jaxfuse.graph import total_flops
from jaxfuse.memory_limit.levers import Ladder, Levers
from jaxfuse.pipeline import Rewritten
from jaxfuse.report.buffers import largest_buffers
from jaxfuse.report.compiling import Refusal
from jaxfuse.report.hlo import peak_bytes, temporary_bytes

_GUIDED_TRIES = 5
# Each miss aims this much lower than the estimate alone would.
_MARGIN = 0.03
# The least part of the temporaries that XLA's memory-saving scheduler has been seen to leave.
_SCHEDULER_LEAVES = 0.7
_PROGRESS_AFTER_SECONDS = 5


@dataclasses.dataclass(frozen=True)
class _Memory:
    peak: int
    temporaries: int

    @property
    def held(self) -> int:
        return self.peak - self.temporaries


_Tries = dict[Levers, _Memory | Refusal]


def fit(
    ladder: Ladder,
    limit: int,
    compile_: Callable[[Rewritten], jax.stages.Compiled | Refusal],
    input_names: Sequence[str],
    devices: int,
) -> Rewritten:
    """The first rewrite whose compiled peak is within `limit`. Depends on no timing."""
    tries: _Tries = {}
    title = f"jaxfuse: fitting the step in {format_bytes(limit)}"
    with tqdm(desc=title, unit="try", delay=_PROGRESS_AFTER_SECONDS, leave=False) as progress:
        for levers in chain(_guided(ladder, limit, devices, tries), _others(ladder, tries)):
            compiled = compile_(rewritten := ladder.rewrite(levers))
            if isinstance(compiled, Refusal):
                tries[levers] = compiled
            else:
                tries[levers] = memory = _Memory(peak_bytes(compiled), temporary_bytes(compiled))
                if memory.peak <= limit:
                    return rewritten.noting("memory_limit", _outcome(ladder, tries, limit, memory))
                progress.set_postfix_str(f"peak {format_bytes(memory.peak)}", refresh=False)
            progress.update()
    raise _failure(ladder, tries, limit, input_names)


def _guided(ladder: Ladder, limit: int, devices: int, tries: _Tries) -> Iterator[Levers]:
    """The likeliest candidates. Each is chosen by what `tries` holds for the one before."""
    levers: Levers | None = Levers()
    while levers is not None and len(tries) < _GUIDED_TRIES:
        yield levers
        last = tries[levers]
        if isinstance(last, Refusal):
            # There is no figure to correct the estimate with, and it is that of all devices.
            aim = min(ladder.estimate(levers) / 2, limit * devices)
        elif last.held > limit:
            return
        else:
            part = (limit - last.held) / last.temporaries
            aim = ladder.estimate(levers) * part * (1 - _MARGIN * len(tries))
            if len(tries) == 1 and part >= _SCHEDULER_LEAVES and ladder.can_reschedule:
                aim = math.inf
        levers = ladder.cheapest(0 if len(tries) == _GUIDED_TRIES - 1 else aim, after=levers)


def _others(ladder: Ladder, tries: _Tries) -> Iterator[Levers]:
    """Every other program that some limit could get. Compiled peaks don't always fall in order."""

    def program(levers: Levers) -> int:
        rewritten = ladder.rewrite(levers)
        return hash((str(rewritten.jaxpr), repr(rewritten.compiler_options)))

    seen = set(map(program, tries))
    for levers in ladder.all():
        if (key := program(levers)) not in seen:
            seen.add(key)
            yield levers


def _outcome(ladder: Ladder, tries: _Tries, limit: int, memory: _Memory) -> list[Finding]:
    """What to report when the last try fits."""
    fits = f"the compiled peak of {format_bytes(memory.peak)} fits in {format_bytes(limit)}"
    if len(tries) == 1:
        return [Finding("declined", f"{fits} already")]
    first, *_, last = tries
    before, after = (total_flops(ladder.rewrite(each).jaxpr) for each in (first, last))
    usual = tries[first]
    start = "a step that didn't compile" if isinstance(usual, Refusal) else format_bytes(usual.peak)
    message = (
        f"{fits}, from {start}, after {len(tries)} compilations, for "
        f"{format_flops(max(after - before, 0))} more ({after / max(before, 1):.2f}x)"
    )
    return [Finding("applied", message), *(Finding("declined", each) for each in _refusals(tries))]


def _refusals(tries: _Tries) -> list[str]:
    refused = (each.message for each in tries.values() if isinstance(each, Refusal))
    return [f"the compiler refused a candidate as too large: {message}" for message in refused]


def _failure(
    ladder: Ladder, tries: _Tries, limit: int, input_names: Sequence[str]
) -> MemoryLimitError:
    if compiled := {levers: each for levers, each in tries.items() if isinstance(each, _Memory)}:
        best, least = min(compiled.items(), key=lambda item: item[1].peak)
        reached = (
            f"The least peak reached is {format_bytes(least.peak)} ({least.peak:,} bytes), of "
            f"which the arguments, constants and results alone are {format_bytes(least.held)}."
        )
    else:
        best = min(tries, key=ladder.estimate)
        reached = f"Nothing compiled: {_refusals(tries)[-1].rstrip('.')}."
    buffers = largest_buffers(ladder.rewrite(best).jaxpr, input_names)
    return MemoryLimitError(
        f"The step doesn't fit in memory_limit={format_bytes(limit)}. {reached} "
        "The largest buffers left (estimated):\n" + "\n".join(f"  {buffer}" for buffer in buffers)
    )
