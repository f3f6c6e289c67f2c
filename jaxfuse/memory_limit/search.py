"""Compiling candidates until one fits. Each compilation corrects the estimates for the next."""

from collections.abc import Callable, Sequence

import jax
from tqdm import tqdm

from jaxfuse.arguments import format_bytes, format_flops
from jaxfuse.context import Finding
from jaxfuse.errors import MemoryLimitError
from jaxfuse.graph import total_flops
from jaxfuse.memory_limit.levers import Ladder, Levers
from jaxfuse.pipeline import Rewritten
from jaxfuse.report.buffers import largest_buffers
from jaxfuse.report.hlo import peak_bytes, temporary_bytes

MOST_COMPILATIONS = 5
# Each miss aims this much lower than the estimate alone would.
_MARGIN = 0.03
# The least part of the temporaries that XLA's memory-saving scheduler has been seen to leave.
_SCHEDULER_LEAVES = 0.7
_PROGRESS_AFTER_SECONDS = 5


def fit(
    ladder: Ladder,
    limit: int,
    compile_: Callable[[Rewritten], jax.stages.Compiled],
    input_names: Sequence[str],
) -> Rewritten:
    """The first rewrite whose compiled peak is within `limit`. Depends on no timing."""
    levers: Levers | None = Levers()
    peaks: dict[Levers, int] = {}
    title = f"jaxfuse: fitting the step in {format_bytes(limit)}"
    with tqdm(
        desc=title, total=MOST_COMPILATIONS, unit="try", delay=_PROGRESS_AFTER_SECONDS, leave=False
    ) as progress:
        while levers is not None and len(peaks) < MOST_COMPILATIONS:
            compiled = compile_(rewritten := ladder.rewrite(levers))
            peak = peaks[levers] = peak_bytes(compiled)
            if peak <= limit:
                return rewritten.noting("memory_limit", [_outcome(ladder, peaks, levers, limit)])
            progress.set_postfix_str(f"peak {format_bytes(peak)}", refresh=False)
            progress.update()
            temporaries = temporary_bytes(compiled)
            held = peak - temporaries
            if held > limit:
                break
            part = (limit - held) / temporaries
            aim = ladder.estimate(levers) * part * (1 - _MARGIN * len(peaks))
            if len(peaks) == MOST_COMPILATIONS - 1:
                aim = 0
            elif len(peaks) == 1 and part >= _SCHEDULER_LEAVES and ladder.can_reschedule:
                aim = float("inf")
            levers = ladder.cheapest(aim, after=levers)

    least = min(peaks, key=peaks.__getitem__)
    buffers = largest_buffers(ladder.rewrite(least).jaxpr, input_names)
    raise MemoryLimitError(
        f"The step doesn't fit in memory_limit={format_bytes(limit)}. The least peak reached is "
        f"{format_bytes(peaks[least])}, of which the arguments and results alone are "
        f"{format_bytes(held)}. The largest buffers left (estimated):\n"
        + "\n".join(f"  {buffer}" for buffer in buffers)
    )


def _outcome(ladder: Ladder, peaks: dict[Levers, int], levers: Levers, limit: int) -> Finding:
    fits = f"the compiled peak of {format_bytes(peaks[levers])} fits in {format_bytes(limit)}"
    if len(peaks) == 1:
        return Finding("declined", f"{fits} already")
    before, after = (total_flops(ladder.rewrite(each).jaxpr) for each in (Levers(), levers))
    return Finding(
        "applied",
        f"{fits}, from {format_bytes(peaks[Levers()])}, after {len(peaks)} compilations, for "
        f"{format_flops(max(after - before, 0))} more ({after / max(before, 1):.2f}x)",
    )
