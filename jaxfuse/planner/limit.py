"""Compiling candidates until one fits. Each compilation corrects the estimates for the next."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import jax
from tqdm import tqdm

from jaxfuse.arguments import format_bytes, format_flops
from jaxfuse.context import Finding
from jaxfuse.cost.compiled import peak_bytes, temporary_bytes
from jaxfuse.cost.compiling import Refusal
from jaxfuse.cost.work import total_flops
from jaxfuse.errors import MemoryLimitError
from jaxfuse.planner.recipes import Recipe, Recipes
from jaxfuse.report.buffers import largest_buffers
from jaxfuse.rewritten import Rewritten

_GUIDED_TRIES = 5
# Each miss aims this much lower than the estimate alone would.
_MARGIN = 0.03
_PROGRESS_AFTER_SECONDS = 5


@dataclasses.dataclass(frozen=True)
class _Memory:
    peak: int
    temporaries: int

    @property
    def held(self) -> int:
        return self.peak - self.temporaries


_Tries = dict[Recipe, _Memory | Refusal]


def fit(
    recipes: Recipes,
    limit: int,
    compile_: Callable[[Rewritten], jax.stages.Compiled | Refusal],
    input_names: Sequence[str],
) -> Rewritten:
    """The first rewrite whose compiled peak is within `limit`. Depends on no timing."""
    tries: _Tries = {}
    title = f"jaxfuse: fitting the step in {format_bytes(limit)}"
    with tqdm(desc=title, unit="try", delay=_PROGRESS_AFTER_SECONDS, leave=False) as progress:
        for recipe in chain(_guided(recipes, limit, tries), _others(recipes, tries)):
            compiled = compile_(rewritten := recipes.rewrite(recipe))
            if isinstance(compiled, Refusal):
                tries[recipe] = compiled
            else:
                tries[recipe] = memory = _Memory(peak_bytes(compiled), temporary_bytes(compiled))
                if memory.peak <= limit:
                    return rewritten.noting("memory_limit", _outcome(recipes, tries, limit, memory))
                progress.set_postfix_str(f"peak {format_bytes(memory.peak)}", refresh=False)
            progress.update()
    raise _failure(recipes, tries, limit, input_names)


def _guided(recipes: Recipes, limit: int, tries: _Tries) -> Iterator[Recipe]:
    """The likeliest candidates. Each is chosen by what `tries` holds for the one before."""
    recipe: Recipe | None = recipes.usual
    while recipe is not None and len(tries) < _GUIDED_TRIES:
        yield recipe
        last, size = tries[recipe], recipes.size(recipe)
        if isinstance(last, Refusal):  # There is no figure to correct the estimate with.
            aim = min(size / 2, limit - recipes.estimate(recipe).held_bytes)
        elif last.held > limit:
            return
        else:
            aim = size * (limit - last.held) / last.temporaries * (1 - _MARGIN * len(tries))
        recipe = recipes.fastest(0 if len(tries) == _GUIDED_TRIES - 1 else aim, [*tries])


def _others(recipes: Recipes, tries: _Tries) -> Iterator[Recipe]:
    """Every other program that some limit could get. Compiled peaks don't always fall in order."""

    def program(recipe: Recipe) -> int:
        rewritten = recipes.rewrite(recipe)
        return hash((str(rewritten.jaxpr), repr(rewritten.compiler_options)))

    seen = set(map(program, tries))
    for recipe in recipes.all():
        if (key := program(recipe)) not in seen:
            seen.add(key)
            yield recipe


def _outcome(recipes: Recipes, tries: _Tries, limit: int, memory: _Memory) -> list[Finding]:
    """What to report when the last try fits."""
    fits = f"the compiled peak of {format_bytes(memory.peak)} fits in {format_bytes(limit)}"
    if len(tries) == 1:
        return [Finding("declined", f"{fits} already")]
    first, *_, last = tries
    before, after = (total_flops(recipes.rewrite(each).jaxpr) for each in (first, last))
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
    recipes: Recipes, tries: _Tries, limit: int, input_names: Sequence[str]
) -> MemoryLimitError:
    if compiled := {recipe: each for recipe, each in tries.items() if isinstance(each, _Memory)}:
        best, least = min(compiled.items(), key=lambda item: item[1].peak)
        reached = (
            f"The least peak reached is {format_bytes(least.peak)} ({least.peak:,} bytes), of "
            f"which the arguments, constants and results alone are {format_bytes(least.held)}."
        )
    else:
        best = min(tries, key=recipes.size)
        reached = f"Nothing compiled: {_refusals(tries)[-1].rstrip('.')}."
    buffers = largest_buffers(recipes.estimate(best), input_names)
    return MemoryLimitError(
        f"The step doesn't fit in memory_limit={format_bytes(limit)}. {reached} "
        "The largest buffers left (estimated):\n" + "\n".join(f"  {buffer}" for buffer in buffers)
    )
