"""`tune`: timing candidate pass lists on the real device."""

import contextlib
import dataclasses
import functools
import math
import statistics
import time
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from tqdm import tqdm

from jaxfuse import _jax
from jaxfuse import passes as rewrites
from jaxfuse.arguments import format_bytes
from jaxfuse.context import Pass
from jaxfuse.cost.compiled import peak_bytes
from jaxfuse.donation.state import state_before
from jaxfuse.errors import JaxfuseError
from jaxfuse.fuse import Fused, fuse
from jaxfuse.report.text import table
from jaxfuse.tolerance import first_difference, jitter
from jaxfuse.transforms.actions import Finder

_RUNTIME_ERRORS = jax.errors.JaxRuntimeError, MemoryError
_ROUNDS = 7
_ROUND_SECONDS, _MOST_CALLS = 0.05, 100
# A gain below this is noise, however steady the timings.
_LEAST_GAIN = 0.03
# More tiles than this only save memory.
_VARIANTS_OF_A_PASS = 4


class PassList(tuple[Pass, ...]):
    """Passes that print as code."""

    def __repr__(self) -> str:
        return f"[{', '.join(map(_as_code, self))}]"


def _as_code(each: Any) -> str:
    name = type(each).__name__
    if getattr(rewrites, name, None) is not type(each):
        return repr(each)
    values = ((field, getattr(each, field.name)) for field in dataclasses.fields(each))
    changed = [
        f"{field.name}={(np.dtype(value).name if isinstance(value, type | np.dtype) else value)!r}"
        for field, value in values
        if value is not field.default and (field.default is None or value != field.default)
    ]
    return f"jaxfuse.{name}({', '.join(changed)})"


@dataclasses.dataclass
class Row:
    """One candidate: its seconds a call in each round and its compiled peak, or why it has none."""

    name: str
    passes: PassList
    times: list[float] = dataclasses.field(default_factory=list)
    peak_bytes: int | None = None
    error: str | None = None

    @property
    def seconds(self) -> float:
        return statistics.median(self.times) if self.times else math.inf

    @property
    def spread(self) -> float:
        """The range of the middle half of the times."""
        return float(np.ptp(np.quantile(self.times, [0.25, 0.75]))) if self.times else 0.0


@dataclasses.dataclass(frozen=True, repr=False)
class Tuning:
    """The table of candidates. `passes` is the best one's, to give to `fuse`."""

    rows: list[Row]
    best: Row

    @property
    def passes(self) -> PassList:
        return self.best.passes

    def __repr__(self) -> str:
        cells = [("", "ms a call", "spread", "peak memory")]
        for row in self.rows:
            figures = f"{row.seconds * 1e3:.3f}", f"{row.spread * 1e3:.3f}"
            peak = "" if row.peak_bytes is None else format_bytes(row.peak_bytes)
            cells.append((row.name, *(figures if row.times else ("", "")), peak))
        notes = ["", *(row.error or ("<- best" if row is self.best else "") for row in self.rows)]
        lines = [f"{line}  {note}".rstrip() for line, note in zip(table(cells), notes)]
        return "\n".join([*lines, f"passes={self.passes!r}"])


def tune(fun: Callable[..., Any], *args: Any, **fuse_options: Any) -> Tuning:
    """Times plain `jit`, the default passes and variants of them, in alternating rounds.

    Each candidate's results are checked against `jit`'s. One that differs or fails is a row in the
    table. The arguments stay intact, but the function's side effects happen on every call.

    Args:
        fun: The step, plain or already under `fuse`.
        *args: Real arguments for it.
        **fuse_options: As for `fuse`. `passes` replaces the defaults as the list to vary.

    Returns:
        The table. Its `.passes` is the fastest list, or the defaults if no gain exceeds the noise.
        With several processes, call it in all of them: each gets the choice of process 0.
    """
    if isinstance(fun, types.MethodType) and isinstance(fun.__func__, Fused):
        return tune(fun.__func__, fun.__self__, *args, **fuse_options)
    if isinstance(fun, Fused):
        return tune(fun._fun, *args, **fun._options | fuse_options)
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(args)):
        raise TypeError("tune runs the function, so args must be arrays, not shapes. Try explain.")
    checked: Any = fuse(fun, **fuse_options)
    usual = checked._options["passes"]
    if jax.process_count() > 1:  # Otherwise the others would wait for one that fails to compile.
        own = _jax.OWN_AUTOTUNING | (fuse_options.get("compiler_options") or {})
        fuse_options |= {"compiler_options": own}
    rows, steps = _prepare(fun, args, usual, fuse_options)
    running = [(row, step) for row, step in zip(rows, steps) if not row.error]
    if not running:
        raise JaxfuseError(f"no candidate could run. Under jit: {rows[0].error}")

    seconds = _time(running[0][1], args, calls=1)
    calls = _from_process_zero(min(math.ceil(_ROUND_SECONDS / seconds), _MOST_CALLS))
    for turn in tqdm(range(_ROUNDS), "jaxfuse: timing", unit="round", leave=False):
        for row, step in running[:: (-1) ** turn]:
            try:
                if not row.error:
                    row.times.append(_time(step, args, calls))
            except _RUNTIME_ERRORS as error:
                if jax.process_count() > 1:
                    raise
                row.times, row.error = [], _failure(error)
    return Tuning(rows, rows[_from_process_zero(choose(rows, default=1))])


def choose(rows: Sequence[Row], default: int) -> int:
    """The fastest row, if it beats the default by more than the noise."""
    fastest = min(range(len(rows)), key=lambda index: rows[index].seconds)
    best, usual = rows[fastest], rows[default]
    noise = max(best.spread + usual.spread, _LEAST_GAIN * best.seconds)
    return fastest if usual.seconds - best.seconds > noise else default


def _candidates(usual: Sequence[Pass]) -> Iterator[Row]:
    yield Row("jit", PassList())
    yield Row("defaults", PassList(usual))
    for left_out in usual:
        yield Row(f"no {type(left_out).__name__}", PassList(p for p in usual if p is not left_out))
    finder: Any
    for finder in (each for each in usual if isinstance(each, Finder)):
        for variant in finder.variants()[:_VARIANTS_OF_A_PASS]:
            if variant != finder:
                varied = PassList(variant if each is finder else each for each in usual)
                yield Row(_as_code(variant).removeprefix("jaxfuse."), varied)


def _prepare(
    fun: Callable[..., Any], args: tuple[Any, ...], usual: Sequence[Pass], options: dict[str, Any]
) -> tuple[list[Row], list[Fused]]:
    """Compiles and checks each candidate, except variants whose program an earlier one has."""
    rows: list[Row] = []
    steps, programs = [], set()
    check = None
    for row in tqdm(list(_candidates(usual)), "jaxfuse: compiling", unit="try", leave=False):
        plain = {} if rows else {"memory_limit": None}
        step = fuse(fun, **options | {"passes": row.passes, "strict": True} | plain)
        program = None
        with _noting_failure(row, is_reference=not rows):
            lowered = step.lower(*args)
            program = lowered.as_text(), repr(step._prepared_for(args).program.compiler_options)
        if _agree_on(row) and program in programs and len(rows) > 1:
            continue
        programs.add(program)
        with _noting_failure(row, is_reference=not rows):
            row.peak_bytes = None if row.error else peak_bytes(lowered.compile())
        if _agree_on(row):
            # A process that fails here leaves the others inside the step's collectives.
            with _noting_failure(row, is_reference=not rows, must_raise=jax.process_count() > 1):
                result = _outcome(step, _copies(args))
                # If `jit` itself runs out of memory, the first candidate that runs is the reference.
                check = check or _check_against(result, step, args)
                if difference := check(result):
                    row.error = f"wrong: {difference}"
            _agree_on(row)
        rows.append(row)
        steps.append(step)
    return rows, steps


@contextlib.contextmanager
def _noting_failure(row: Row, is_reference: bool, must_raise: bool = False) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_rejected_by_jit = is_reference and not _jax.is_out_of_memory(error)
        if must_raise or is_rejected_by_jit:
            raise
        row.error = _failure(error)


def _agree_on(row: Row) -> bool:
    """Whether the candidate still stands in all processes. None goes on with it alone."""
    if not multihost_utils.process_allgather(np.bool_(not row.error)).all():
        row.error = row.error or "failed in another process"
    return not row.error


def _check_against(expected: Any, step: Fused, args: tuple[Any, ...]) -> Callable[..., str | None]:
    before = state_before(step._jit.call(args, {}))
    return functools.partial(
        first_difference,
        expected=expected,
        jittered=_outcome(step, _copies(jitter(args))),
        before=_with_refs(before, args),
        may_vanish=True,  # Nothing here tells whether a NaN came from discarded work.
    )


def _failure(error: Exception) -> str:
    return f"failed: {(str(error) or type(error).__name__).splitlines()[0]}"


def _outcome(step: Fused, args: tuple[Any, ...]) -> Any:
    """What a call returns, and what it leaves in any refs that it was given."""
    return jax.block_until_ready(_with_refs(step(*args), args))


def _with_refs(result: Any, args: tuple[Any, ...]) -> Any:
    written = [leaf[...] for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Ref)]
    return {"returned": result, "refs": written} if written else result


def _copies(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Arguments that a call may donate or write to."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, jax.Ref):
            return jax.new_ref(leaf[...])
        return leaf.copy() if isinstance(leaf, jax.Array | np.ndarray) else leaf

    return jax.block_until_ready(jax.tree.map(copy, args))


def _time(step: Fused, args: tuple[Any, ...], calls: int) -> float:
    total = 0.0
    for _ in range(calls):
        fresh = _copies(args)
        start = time.perf_counter()
        jax.block_until_ready(step(*fresh))
        total += time.perf_counter() - start
    return total / calls


def _from_process_zero(value: int) -> int:
    return int(multihost_utils.broadcast_one_to_all(np.int32(value)))
