"""A plan, which is data, and the program that it gives."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from jax.extend.core import ClosedJaxpr

from jaxfuse import _jax
from jaxfuse.analysis.purity import unordered_effect
from jaxfuse.context import Context, Finding, target_of
from jaxfuse.ir import inline_calls, user_line
from jaxfuse.planner.checks import check_rewrite
from jaxfuse.transforms.actions import Action
from jaxfuse.transforms.convolutions import with_fast_convolutions

_UNORDERED = (
    "a gradient may be taken outside, and the effect in a custom rule could then change places "
    "with another"
)


@dataclasses.dataclass(frozen=True)
class Plan:
    """Actions in order, each on the program that those before it leave."""

    actions: tuple[Action, ...] = ()
    compiler_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def to_json(self) -> str:
        names = {kind: name for name, kind in Action.by_name.items()}
        actions = [(names[type(each)], vars(each)) for each in self.actions]
        return json.dumps({"actions": actions, "compiler_options": self.compiler_options})

    @classmethod
    def from_json(cls, text: str) -> "Plan":
        data = json.loads(text)
        actions = (
            Action.by_name[name](**{field: _frozen(value) for field, value in fields.items()})
            for name, fields in data["actions"]
        )
        return cls(tuple(actions), data["compiler_options"])


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


@dataclasses.dataclass(frozen=True)
class Turn:
    """What one finder reported, and if it changed anything, the program and the plan after it."""

    name: str
    findings: tuple[Finding, ...] = ()
    result: tuple[ClosedJaxpr, Plan] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Rewritten:
    """What `plan` makes of the `original`, with nested calls inlined and dead code dropped."""

    original: ClosedJaxpr
    jaxpr: ClosedJaxpr
    plan: Plan = dataclasses.field(default_factory=Plan)
    turns: tuple[Turn, ...] = ()
    is_changed: bool = False

    def opening(self, name: str, findings: Iterable[Finding] = ()) -> "Rewritten":
        """With a new turn, which takes the findings from now on."""
        return dataclasses.replace(self, turns=(*self.turns, Turn(name, tuple(findings))))

    def noting(self, findings: Iterable[Finding], **changes: Any) -> "Rewritten":
        """What the turn has declined already isn't counted again."""
        *earlier, last = self.turns
        new = [f for f in findings if f.kind != "declined" or f not in last.findings]
        last = dataclasses.replace(last, findings=(*last.findings, *new), **changes)
        return dataclasses.replace(self, turns=(*earlier, last))

    def after(self, action: Action, effect: "Effect") -> "Rewritten":
        jaxpr, options, findings = effect
        acts = jaxpr is not self.jaxpr or options != self.plan.compiler_options
        if not acts and not action.needs_tools:
            return self.noting(findings)
        plan = Plan((*self.plan.actions, action), options)
        is_changed = self.is_changed or jaxpr is not self.jaxpr
        new = dataclasses.replace(self, jaxpr=jaxpr, plan=plan, is_changed=is_changed)
        return new.noting(findings, **{"result": (jaxpr, plan)} if acts else {})

    @property
    def program(self) -> tuple[ClosedJaxpr, str]:
        """Equal for plans that differ only in what changes nothing."""
        return self.jaxpr, repr(self.plan.compiler_options)

    def finished(self, context: Context) -> ClosedJaxpr:
        """What `jit` is to compile. If no action changed it, that is the very jaxpr that it traced."""
        if not self.is_changed:
            return self.original
        is_laid_out = target_of(context).compiler.lays_out_inner_convolutions
        return self.jaxpr if is_laid_out else _laid_out(self.jaxpr)

    def passes_that(self, kind: str) -> list[str]:
        return [turn.name for turn in self.turns if any(f.kind == kind for f in turn.findings)]


# What an action leaves: the jaxpr, all compiler options so far, and its findings.
Effect = tuple[ClosedJaxpr, Mapping[str, Any], list[Finding]]


def _laid_out(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """The same object each time, so that a program that was compiled to check it isn't compiled again."""
    return _if_laid_out_otherwise(jaxpr) or jaxpr


@_jax.cache_by_jaxpr
def _if_laid_out_otherwise(jaxpr: ClosedJaxpr) -> ClosedJaxpr | None:
    return None if (new := with_fast_convolutions(jaxpr)) is jaxpr else new


def flattened(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    return _jax.without_dead_code(inline_calls(jaxpr))


def effect_of(action: Action, version: Rewritten, context: Context) -> Effect:
    old, options = version.jaxpr, version.plan.compiler_options
    own = dataclasses.replace(context, compiler_options=dict(options), findings=[])
    if (jaxpr := action.apply(old, own)) is not old:
        check_rewrite(jaxpr, old)
        if action.may_reorder and context.nested and (eqn := unordered_effect(old)):
            return old, options, [Finding("declined", _UNORDERED, user_line(eqn))]
        jaxpr = flattened(jaxpr)
    return jaxpr, own.compiler_options, own.findings


def apply(plan: Plan, jaxpr: ClosedJaxpr, context: Context) -> Rewritten:
    """Needs no search and no estimate. Raises `ValueError` if the plan is for another program."""
    version = Rewritten(jaxpr, flattened(jaxpr) if plan.actions else jaxpr)
    for action in plan.actions:
        version = version.opening(type(action).__name__)
        version = version.after(action, effect_of(action, version, context))
    if version.plan != plan:
        raise ValueError("an action of the plan finds nothing to do")
    return version
