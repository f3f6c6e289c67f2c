"""How a built-in pass meets the planner: it offers options, and the planner prices and picks them."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, Literal, TypeVar

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfuse.arguments import check_choice
from jaxfuse.context import Context, Pass
from jaxfuse.cost import Estimate, Target

T = TypeVar("T")
# How each finding begins that stands only while the frugal scheduler is asked for.
SCHEDULES = "XLA schedules for memory"
# Returns its jaxpr for no change. It reports to the context, and may ask it for compiler options.
Rewrite = Callable[[ClosedJaxpr, Context], ClosedJaxpr]


@dataclasses.dataclass(frozen=True)
class Option:
    """One way in which a pass could change a program.

    Attributes:
        name: What it does, as the subject of a sentence in the report.
        hint: How a user gets it even if the planner declines.
        aim: What it must gain. Skipping work gains time, and is allowed more memory.
        parts: Gives the rewrite in pieces, which are tried one by one if the whole is declined.
    """

    rewrite: Rewrite
    name: str
    hint: str | None = None
    aim: Literal["time", "skipping", "memory"] = "time"
    parts: Callable[[], Sequence[tuple[Rewrite, JaxprEqn]]] = tuple


class Terms(abc.ABC):
    """What the planner tells a pass, so that it can leave out the places that can't pay."""

    target: Target

    @abc.abstractmethod
    def estimate(self, jaxpr: ClosedJaxpr, outermost: bool = True) -> Estimate:
        """The cost of the whole step, or of a body on its own."""

    @abc.abstractmethod
    def is_worth_saving(self, temporaries: int, saved: int) -> bool:
        """Whether to change a program for so many of its bytes."""

    @abc.abstractmethod
    def spare_bytes(self, peak: int) -> float:
        """How far one rewrite may raise this peak."""

    @abc.abstractmethod
    def may_repeat(self, seconds: float, before: float) -> bool:
        """Whether work that a predicate keeps may take that long, so that it can be skipped."""

    @abc.abstractmethod
    def score(self, seconds: float, held: int, temporaries: int) -> float:
        """Of two programs within the budget, the one with the lower score is the better."""

    @abc.abstractmethod
    def pick(self, choices: Sequence[T], scores: Sequence[float]) -> T:
        """The first of those whose scores estimates can't tell from the best."""

    @property
    @abc.abstractmethod
    def forced(self) -> "Terms":
        """The terms once the rewrite is decided, and only the place is left to choose."""


class Offering(abc.ABC):
    """A built-in pass. It knows where its rewrite is legal, and leaves the choice to the planner."""

    # Whether the planner may run it on several versions of a program. Otherwise it gets the best.
    is_quick: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def is_forced(self) -> bool:
        """Whether its arguments ask for the rewrite. Then its first option is taken unpriced."""

    @abc.abstractmethod
    def options(self, jaxpr: ClosedJaxpr, context: Context, terms: Terms) -> Iterable[Option]:
        """Alternatives, of which at most one is taken. The context takes why there are none."""

    @abc.abstractmethod
    def variants(self) -> Sequence[Pass]:
        """Forced settings of the pass, mildest first, for `memory_limit` and `tune` to try."""

    def run(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        """The planner, applied to this pass alone."""
        from jaxfuse.planner.search import run_alone  # The one import that points upwards.

        return run_alone(self, jaxpr, context)


@dataclasses.dataclass(frozen=True)
class WithPolicy(Offering):
    """A pass whose only setting is whether the planner has a say."""

    policy: Literal["profitable", "always"] = "profitable"

    def __post_init__(self) -> None:
        check_choice("policy", self.policy, "profitable", "always")

    @property
    def is_forced(self) -> bool:
        return self.policy == "always"

    def variants(self) -> Sequence[Pass]:
        return [dataclasses.replace(self, policy="always")]
