"""What the built-in passes share. Each is the public settings of a finder."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

from jax.extend.core import ClosedJaxpr

from jaxfuse.arguments import check_choice
from jaxfuse.context import Context
from jaxfuse.planner.search import Search
from jaxfuse.transforms.actions import Finder


class BuiltIn(Finder):
    def run(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        """The planner's search, over this pass alone."""
        own = context
        if context.donated and len(context.donated) != len(jaxpr.in_avals):  # A part of the step.
            own = dataclasses.replace(context, in_shardings=(), donated=(), aliases={})
        best = Search(jaxpr, own, strict=None).best((self,))
        context.compiler_options.update(best.plan.compiler_options)
        context.findings += best.turns[-1].findings
        return best.jaxpr if best.is_changed else jaxpr


@dataclasses.dataclass(frozen=True)
class WithPolicy(BuiltIn):
    """A pass whose first setting is whether the planner has a say."""

    policy: Literal["profitable", "always"] = "profitable"

    def __post_init__(self) -> None:
        check_choice("policy", self.policy, "profitable", "always")

    @property
    def is_forced(self) -> bool:
        return self.policy == "always"

    def variants(self) -> Sequence[Finder]:
        return [dataclasses.replace(self, policy="always")]
