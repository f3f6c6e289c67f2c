"""Choosing among the options that passes offer.

The passes take turns. Each extends a few versions of the program by each of its options, and the
versions that the budget allows go on. So an option is priced in the program that results, with and
without those before it, and the work stays linear in the program's size.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfuse import _jax
from jaxfuse.analysis.purity import unordered_effect
from jaxfuse.context import Context, Finding, Pass
from jaxfuse.cost import Estimate
from jaxfuse.ir import inline_calls, user_line
from jaxfuse.ir.limits import out_of_reach
from jaxfuse.passes import default_passes
from jaxfuse.planner.budget import Budget
from jaxfuse.planner.checks import check_rewrite, contained
from jaxfuse.rewritten import Rewritten
from jaxfuse.transforms.convolutions import with_fast_convolutions
from jaxfuse.transforms.offering import Offering, Option, Rewrite

# Each version costs the later passes another walk over the program, and so does each part.
_MOST_VERSIONS, _MOST_PARTS = 2, 8
_UNORDERED = (
    "a gradient may be taken outside, and the effect in a custom rule could then change places "
    "with another"
)


def plan(start: Rewritten, passes: Iterable[Pass], context: Context, strict: bool) -> Rewritten:
    """The best program that these passes can make. If none changes it, that is the very same jaxpr."""
    if not (passes := tuple(passes)):
        return start
    if reason := out_of_reach(start.jaxpr):
        for each in passes:
            start = start.noting(type(each).__name__, [Finding("declined", reason)])
        return start
    flat = _jax.without_dead_code(inline_calls(start.jaxpr))
    search = _Search(dataclasses.replace(start, jaxpr=flat), context)
    for each in _in_order(passes):
        with contained(each, strict) as failure:
            search.offer(each)
        search.note(each, failure)
    best = search.best().rewritten
    if best.jaxpr is flat:
        return dataclasses.replace(best, jaxpr=start.jaxpr)
    if search.budget.target.compiler.lays_out_inner_convolutions:
        return best
    return dataclasses.replace(best, jaxpr=with_fast_convolutions(best.jaxpr))


def run_alone(offering: Offering, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
    """A built-in pass under the public protocol."""
    if reason := out_of_reach(jaxpr):
        context.declined(reason)
        return jaxpr
    own = context
    if context.donated and len(context.donated) != len(jaxpr.in_avals):  # It is a part of the step.
        own = dataclasses.replace(context, in_shardings=(), donated=(), aliases={})
    search = _Search(Rewritten(flat := inline_calls(jaxpr)), own)
    search.offer_options(offering)
    best = search.best().rewritten
    context.compiler_options.update(best.compiler_options)
    context.findings += [finding for _, found in best.findings for finding in found]
    return jaxpr if best.jaxpr is flat else best.jaxpr


def _in_order(passes: Sequence[Pass]) -> Iterator[Pass]:
    """Passes that leave the choice to the planner leave their order to it too. Others keep their place."""
    rank = {type(each): place for place, each in enumerate(default_passes())}
    for is_free, run in itertools.groupby(passes, lambda p: type(p) in rank and not _is_forced(p)):
        yield from sorted(run, key=lambda each: rank[type(each)] if is_free else 0)


def _is_forced(each: Pass) -> bool:
    return not _is_built_in(each) or each.is_forced  # type: ignore[attr-defined]


def _is_built_in(each: Pass) -> bool:
    """A user's subclass with a `run` of its own is a pass of theirs."""
    return isinstance(each, Offering) and type(each).run is Offering.run


@dataclasses.dataclass(frozen=True)
class _Version:
    rewritten: Rewritten
    skips_work: bool = False


class _Search:
    def __init__(self, start: Rewritten, context: Context) -> None:
        self._context, self._versions = context, [_Version(start)]
        self.budget = Budget(start.jaxpr, context)

    def best(self) -> _Version:
        return self._versions[0]

    def note(self, each: Pass, findings: Sequence[Finding]) -> None:
        if findings:
            self._versions = [_noting(version, each, findings) for version in self._versions]

    def offer(self, each: Pass) -> None:
        if _is_built_in(each):
            self.offer_options(each)  # type: ignore[arg-type]
        else:
            self._versions = [self._apply(self.best(), each, each.run)]

    def offer_options(self, each: Offering) -> None:
        versions = self._versions if each.is_quick and not each.is_forced else [self.best()]
        extended = [new for version in versions for new in self._extend(version, each)]
        self._versions = self._ranked(extended)[:_MOST_VERSIONS]

    def _extend(self, version: _Version, each: Offering) -> list[_Version]:
        """The best option of the pass, if the budget allows one, and the version without any."""
        asked = self._fresh_context()
        terms = self.budget.forced if each.is_forced else self.budget
        options = list(each.options(version.rewritten.jaxpr, asked, terms))
        if not options:
            return [_noting(version, each, asked.findings)]
        if each.is_forced:
            return [self._apply(version, each, options[0].rewrite, asked.findings)]
        taken, declined = list[_Version](), list[tuple[list[Finding], list[Finding]]]()
        for option in options:
            new = self._apply(version, each, option.rewrite, asked.findings, option)
            if _is_same(new, version):
                return [*self._ranked(taken)[:1], *(() if taken else [new])]
            if objection := self._objection(option, version, new):
                declined.append(_declined(option, objection, new))
            else:
                taken.append(new)
        if taken:
            lost = _declined(options[0], "would keep a later pass from gaining more", taken[0])
            return [
                self._ranked(taken)[0],
                _noting(version, each, [*asked.findings, *lost[0], *lost[1]]),
            ]
        reasons, found = declined[0]
        if len(parts := options[0].parts()) > 1:
            version, reasons = self._in_parts(version, each, options[0], parts)
        return [_noting(version, each, [*asked.findings, *reasons, *found])]

    def _in_parts(
        self,
        start: _Version,
        each: Offering,
        option: Option,
        parts: Sequence[tuple[Rewrite, JaxprEqn]],
    ) -> tuple[_Version, list[Finding]]:
        """Takes as many pieces of an option as the budget allows."""
        version, found = start, []
        for number, (rewrite, eqn) in enumerate(parts):
            objection: str | None = f"was tried in no more than {_MOST_PARTS} places"
            if number < _MOST_PARTS:
                new = self._apply(version, each, rewrite, option=option)
                objection = self._objection(option, version, new)
            if objection:
                found.append(
                    Finding("declined", f"{option.name} {objection}", user_line(eqn), option.hint)
                )
                continue
            found += [
                finding for finding in new.rewritten.findings[-1][1] if finding.kind == "applied"
            ]
            bare = dataclasses.replace(new.rewritten, findings=start.rewritten.findings)
            version = dataclasses.replace(new, rewritten=bare)
        return version, found

    def _apply(
        self,
        version: _Version,
        each: Pass,
        rewrite: Rewrite,
        found: Sequence[Finding] = (),
        option: Option | None = None,
    ) -> _Version:
        old, context = version.rewritten, self._fresh_context()
        jaxpr = rewrite(old.jaxpr, context)
        if jaxpr is not old.jaxpr:
            check_rewrite(jaxpr, old.jaxpr)
            if _is_built_in(each) and context.nested and (eqn := unordered_effect(old.jaxpr)):
                return _noting(version, each, [Finding("declined", _UNORDERED, user_line(eqn))])
        name = type(each).__name__
        new = old.after(jaxpr, context.compiler_options).noting(name, [*found, *context.findings])
        skips = jaxpr is not old.jaxpr and option is not None and option.aim == "skipping"
        return _Version(new, version.skips_work or skips)

    def _objection(self, option: Option, old: _Version, new: _Version) -> str | None:
        return self.budget.objection(option, self._price(old), self._price(new), new.skips_work)

    def _ranked(self, versions: list[_Version]) -> list[_Version]:
        """Best first. A single version is never priced."""
        if len(versions) < 2:
            return versions
        scores = {}
        for at, price in enumerate(map(self._price, versions)):
            scores[at] = self.budget.score(price.seconds, price.held_bytes, price.temporary_bytes)
        # Among near equals the earliest wins, which has the most rewrites that the budget allowed.
        ranked = []
        while scores:
            del scores[at := self.budget.pick([*scores], [*scores.values()])]
            ranked.append(versions[at])
        return ranked

    def _price(self, version: _Version) -> Estimate:
        return self.budget.price(version.rewritten.jaxpr, version.rewritten.compiler_options)

    def _fresh_context(self) -> Context:
        return dataclasses.replace(self._context, compiler_options={}, findings=[])


def _noting(version: _Version, each: Pass, findings: Sequence[Finding]) -> _Version:
    rewritten = version.rewritten.noting(type(each).__name__, findings)
    return dataclasses.replace(version, rewritten=rewritten)


def _is_same(first: _Version, second: _Version) -> bool:
    one, other = first.rewritten, second.rewritten
    return one.jaxpr is other.jaxpr and one.compiler_options == other.compiler_options


def _declined(
    option: Option, objection: str, trial: _Version
) -> tuple[list[Finding], list[Finding]]:
    """The planner's reason at each line that the trial changed, and what it declined itself."""
    found = trial.rewritten.findings[-1][1]
    lines = dict.fromkeys(each.line for each in found if each.kind == "applied" and each.line)
    reason = f"{option.name} {objection} (estimated)"
    own = [Finding("declined", reason, line, option.hint) for line in lines or [None]]
    return own, [each for each in found if each.kind == "declined"]
