"""What to tell someone whose step doesn't fit: where the bytes are, and what would free some."""

from collections.abc import Collection, Iterator, Sequence

from jaxfuse.arguments import format_bytes
from jaxfuse.context import target_of
from jaxfuse.cost.compiling import Refusal
from jaxfuse.ir import nbytes
from jaxfuse.planner.limit import Fit, Measured
from jaxfuse.planner.shrinking import Shrinker
from jaxfuse.report.buffers import largest_buffers
from jaxfuse.report.obstacles import obstacles

# A step that frees less than this part of the peak isn't worth naming.
_WORTH_NAMING = 0.02
# Nor is less than this part of it that the estimate doesn't see.
_UNSEEN = 0.1


class Advice:
    """`state` are the inputs that are donated, or that `donate=True` would donate.

    `offloading` is what could use the host's memory, or `None` if the user allows that already.
    """

    def __init__(
        self,
        miss: Fit,
        input_names: Sequence[str],
        state: Collection[int],
        offloading: Shrinker | None,
    ) -> None:
        self.miss, self.input_names, self.state, self.offloading = (
            miss,
            input_names,
            state,
            offloading,
        )
        self._context = miss.shrinker.search.context
        self._estimate = miss.shrinker.estimate(miss.settings)

    def text(self) -> str:
        lines, rewritten = list(self._reached()), self.miss.rewritten
        findings = [each for turn in rewritten.turns for each in turn.findings]
        if whole := [*obstacles(rewritten.jaxpr, self._estimate, findings)]:
            lines += ["What stays whole:", *(f"  {each}" for each in whole)]
        worth = _WORTH_NAMING * self._peak
        hints = [*self._donating(), *self._offloading(), *self._sharding(), *self._halving()]
        if helpful := sorted((each for each in hints if each[0] >= worth), reverse=True):
            lines += ["What would help:", *(f"  {text}" for _, text in helpful)]
        if not self.offloading and not (target := target_of(self._context)).host_bandwidth:
            lines.append(
                f"offload=True can't help: a {target.name} has no pinned host memory apart from its own."
            )
        buffers = largest_buffers(self._estimate, self.input_names)
        lines += ["The largest buffers left (estimated):", *(f"  {each}" for each in buffers)]
        if (unseen := self._peak - self._estimate.peak_bytes) >= _UNSEEN * self._peak:
            lines.append(f"  {format_bytes(unseen):>10}  XLA's own copies and workspace")
        return "\n".join(lines)

    @property
    def _peak(self) -> int:
        least = self.miss.compiled
        return least.peak if isinstance(least, Measured) else self._estimate.peak_bytes

    def _bytes(self, inputs: Collection[int]) -> int:
        return sum(self._estimate.inputs[at].nbytes for at in inputs)

    @property
    def _batch(self) -> list[int]:
        return [at for at in range(len(self.input_names)) if at not in self.state]

    def _reached(self) -> Iterator[str]:
        if isinstance(least := self.miss.compiled, Refusal):
            yield f"Nothing compiled: the compiler refused every candidate as too large: {least.message}"
            return
        yield f"The least peak reached is {format_bytes(least.peak)} ({least.peak:,} bytes):"
        state, batch = self._bytes(self.state), self._bytes(self._batch)
        parts = {
            "state": state,
            "batch and other arguments": batch,
            "constants, and results that reuse no argument": max(least.held - state - batch, 0),
            "temporaries": least.temporaries,
        }
        yield from (f"  {format_bytes(size):>10}  {name}" for name, size in parts.items())
        yield f"No rewrite goes below the floor of {format_bytes(least.held)}: all but the temporaries."

    def _donating(self) -> Iterator[tuple[int, str]]:
        donated = self._context.donated
        saved = self._bytes([at for at in self.state if not donated[at]])
        yield (
            saved,
            f"donate=True lowers the floor by {format_bytes(saved)}: the new state replaces the old.",
        )

    def _offloading(self) -> Iterator[tuple[int, str]]:
        if self.offloading and target_of(self._context).host_bandwidth:
            saved = self._estimate.temporary_bytes - self.offloading.size(
                self.offloading.smallest[0]
            )
            yield (
                saved,
                f"offload=True frees about {format_bytes(max(saved, 0))} of temporaries (estimated).",
            )

    def _sharding(self) -> Iterator[tuple[int, str]]:
        inputs, context = self._estimate.inputs, self._context
        count = max(len(context.devices or ()), 2)
        whole = [
            at
            for at, value in enumerate(inputs)
            if value.nbytes == nbytes(value.atom) > 0
            and any(n % count == 0 for n in value.atom.aval.shape)
        ]
        if (at := max(whole, key=lambda at: inputs[at].nbytes, default=None)) is not None:
            share = lambda places: format_bytes(self._bytes(places) * (count - 1) // count)
            name = self.input_names[at]
            text = (
                f"Sharding {name} over {count} devices takes {share([at])} off each one's arguments"
            )
            if len(whole) > 1:
                text += f", and sharding all {len(whole)} arrays that are whole {share(whole)}"
            yield self._bytes(whole) * (count - 1) // count, f"{text}."

    def _halving(self) -> Iterator[tuple[int, str]]:
        """What has the size of a leaf of the state is taken for its gradient, which stays."""
        estimate = self._estimate
        if not self.state or not (batch := self._bytes(self._batch)):
            return
        shapes = {getattr(estimate.inputs[at].atom.aval, "shape", None) for at in self.state}
        values = (each.value for each in estimate.timeline.at_peak_in_full())
        staying = sum(v.nbytes for v in values if getattr(v.atom.aval, "shape", None) in shapes)
        least = self.miss.compiled
        temporaries = least.temporaries if isinstance(least, Measured) else estimate.temporary_bytes
        shrinking = max(temporaries - staying, 0) // 2
        yield (
            batch // 2 + shrinking,
            (
                f"Half the batch frees {format_bytes(batch // 2)} of arguments, and perhaps "
                f"{format_bytes(shrinking)} of temporaries (estimated)."
            ),
        )
