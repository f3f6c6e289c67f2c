"""The search: finders take turns, and the objective picks among their actions.

Each finder extends a few versions of the program, and the best that the objective allows go on. So
an action is priced in the program that results, with and without those before it, and the work stays
linear in the program's size. A limit and `tune` ask for the same search with other settings.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr

from jaxfuse import _jax
from jaxfuse.context import Context, Finding
from jaxfuse.cost import Estimate
from jaxfuse.ir.limits import out_of_reach
from jaxfuse.objective import Objective, first_of_the_best
from jaxfuse.planner.checks import contained
from jaxfuse.planner.plan import Effect, Rewritten, Turn, effect_of, flattened
from jaxfuse.transforms.actions import Action, Finder

# Each version costs the later finders another walk over the program, and so does each of the others.
_MOST_VERSIONS, _MOST_ROUNDS, _MOST_FALLBACKS = 2, 8, 8

# `None` leaves a finder out.
Settings = tuple[Finder | None, ...]


class Search:
    """The plans of one step. Settings that begin alike share their work.

    `turns` head each report. With `strict=None` a finder's own error is raised, for a search
    further out to deal with.
    """

    def __init__(
        self, jaxpr: ClosedJaxpr, context: Context, strict: bool | None, turns: Sequence[Turn] = ()
    ) -> None:
        self.jaxpr, self.context, self._strict = jaxpr, context, strict
        self._turns = tuple(turns)
        self._versions: dict[tuple[Finder, ...], list[Rewritten]] = {}
        self._effects: dict[tuple[object, Action], Effect] = {}
        self._sound: set[ClosedJaxpr] = set()
        self.failed: set[str] = set()

    @functools.cached_property
    def obstacle(self) -> str | None:
        return out_of_reach(self.jaxpr)

    @functools.cached_property
    def objective(self) -> Objective:
        return Objective(self.jaxpr if self.obstacle else flattened(self.jaxpr), self.context)

    def best(self, settings: Settings) -> Rewritten:
        finders: list[Finder] = []
        for each in filter(None, settings):
            finders[-1:] = finders[-1].beside(each) if finders else [each]
        return self._after(tuple(finders))[0]

    def estimate(self, version: Rewritten) -> Estimate:
        return self.objective.estimate(version.jaxpr, version.plan.compiler_options)

    def _after(self, finders: tuple[Finder, ...]) -> list[Rewritten]:
        """The versions that are left after these have had their turns, the best first."""
        if not finders:
            return [Rewritten(self.jaxpr, self.objective.original, turns=self._turns)]
        if finders not in self._versions:
            self._versions[finders] = self._turn(self._after(finders[:-1]), finders[-1])
        return self._versions[finders]

    def _turn(self, versions: list[Rewritten], finder: Finder) -> list[Rewritten]:
        name = finder.title
        if self.obstacle:
            return [versions[0].opening(name, [Finding("declined", self.obstacle)])]
        if name in self.failed:  # It has warned once.
            return versions
        opened = [each.opening(name) for each in versions]
        with contained(name, self._strict) as failure:
            if finder.is_forced:
                return self._checked([self._forced(opened[0], finder)])
            asked = opened if finder.is_quick else opened[:1]
            extended = [new for each in asked for new in self._priced(each, finder)]
            if len(extended) == 1:  # It has nothing to offer, so it stands in the way of none.
                extended += [
                    each.noting(extended[0].turns[-1].findings) for each in opened[len(asked) :]
                ]
            return self._checked(self._ranked(extended))
        self.failed.add(name)
        return [each.noting(failure) for each in opened]

    def _checked(self, versions: list[Rewritten]) -> list[Rewritten]:
        """The types inside a program take long to check, so only those that go on are."""
        for jaxpr in {each.jaxpr for each in versions if each.is_changed} - self._sound:
            _jax.check_types(jaxpr)
            self._sound.add(jaxpr)
        return versions

    def _forced(self, version: Rewritten, finder: Finder) -> Rewritten:
        before, (version, actions) = version.jaxpr, self._find(version, finder)
        version = functools.reduce(self.apply, actions, version)
        further = version.jaxpr is not before and finder.after(actions[-1], before)
        return self._forced(version, further) if further else version

    def _priced(self, start: Rewritten, finder: Finder) -> list[Rewritten]:
        """The best that the objective allows of the finder's actions, and the version without any.

        It judges them together, so one that is declined alone may be taken with the next.
        """
        allowed: list[Rewritten] = []
        left: dict[Rewritten, Rewritten] = {}  # Each version, with why it goes no further.
        front = {start: finder}
        for _ in range(_MOST_ROUNDS):
            further = {}
            for version, own in front.items():
                left[version], actions = self._find(version, own)
                for new in self._trials(start, left, version, actions):
                    allowed += [] if self._objection(start, new) else [new]
                    follower = own.after(new.plan.actions[-1], version.jaxpr)
                    if follower and self._score(new) < self._score(version):
                        further[new] = follower
            front = {each: further[each] for each in self._ranked([*further])}
        best = [left.get(each, each) for each in self._ranked(allowed)[:1]]
        lost = (
            _declined(start, each, "would keep a later pass from gaining more") for each in best
        )
        return [*best, left[start].noting(itertools.chain(*lost))]

    def _trials(
        self,
        start: Rewritten,
        left: dict[Rewritten, Rewritten],
        version: Rewritten,
        actions: Sequence[Action],
    ) -> Iterator[Rewritten]:
        """The version after each action, and after the first fallback of one that is declined."""
        asked = left[version]
        for action in actions:
            if (new := self.apply(asked, action)).program == asked.program:
                found = new.turns[-1].findings[len(asked.turns[-1].findings) :]
                left[version] = dataclasses.replace(left[version], plan=new.plan).noting(found)
                continue
            if version is not start and self.estimate(new).seconds > self.estimate(asked).seconds:
                continue  # What the turn has gained in time isn't there to be spent.
            yield new
            if objection := self._objection(start, new):
                left[version] = left[version].noting(_declined(asked, new, objection))
                fallbacks = action.fallbacks(version.jaxpr, self._scratch())
                smaller = (
                    self.apply(asked, f) for f in itertools.islice(fallbacks, _MOST_FALLBACKS)
                )
                acting = (each for each in smaller if each.program != asked.program)
                yield from itertools.islice((f for f in acting if not self._objection(start, f)), 1)

    def _find(self, version: Rewritten, finder: Finder) -> tuple[Rewritten, list[Action]]:
        actions = list(finder.find(version.jaxpr, asked := self._scratch(), self.objective))
        return version.noting(asked.findings), actions

    def apply(self, version: Rewritten, action: Action) -> Rewritten:
        if (key := (version.program, action)) not in self._effects:
            self._effects[key] = effect_of(action, version, self.context)
        return version.after(action, self._effects[key])

    def _objection(self, start: Rewritten, new: Rewritten) -> str | None:
        aim = new.plan.actions[len(start.plan.actions)].aim
        skips = any(action.aim == "skipping" for action in new.plan.actions)
        return self.objective.objection(aim, self.estimate(start), self.estimate(new), skips)

    def _score(self, version: Rewritten) -> float:
        price = self.estimate(version)
        return self.objective.score(price.seconds, price.peak_bytes)

    def _ranked(self, versions: list[Rewritten]) -> list[Rewritten]:
        """The few best. Among near equals the earliest wins. A single version is never priced."""
        ranked: list[Rewritten] = []
        while len(versions) > 1 and len(ranked) < _MOST_VERSIONS:
            ranked.append(first_of_the_best(versions, self._score))
            versions = [each for each in versions if each is not ranked[-1]]
        return [*ranked, *versions][:_MOST_VERSIONS]

    def _scratch(self) -> Context:
        return dataclasses.replace(self.context, compiler_options={}, findings=[])


def _declined(version: Rewritten, trial: Rewritten, objection: str) -> list[Finding]:
    """The objection at each place that the trial changed, and what it declined itself."""
    action = trial.plan.actions[len(version.plan.actions)]
    found = trial.turns[-1].findings[len(version.turns[-1].findings) :]
    lines: list[Any] = [each.line for each in found if each.kind == "applied" and each.line]
    reason = f"{action.name} {objection} (estimated)"
    own = [Finding("declined", reason, line, action.hint) for line in lines or [None]]
    return [*own, *(each for each in found if each.kind == "declined")]
