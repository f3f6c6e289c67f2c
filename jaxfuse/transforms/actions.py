"""How a rewrite meets the planner: its finder lists actions, and the planner prices and picks them."""

import abc
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar

from jax.extend.core import ClosedJaxpr

from jaxfuse.context import Context
from jaxfuse.cost import Estimate
from jaxfuse.objective import Aim, Objective

ASK_FOR_A_LIMIT = "pass memory_limit= to fuse, or tiles= to TileRows"


class Action(abc.ABC):
    """One decision, as a frozen dataclass of numbers, strings and tuples of those.

    It proves its own legality where it is applied, so no plan can change a result.

    Attributes:
        name: What it does, as the subject of a sentence in the report.
        hint: How a user gets it even if the planner declines.
        may_reorder: Whether it may change the order of equations that don't depend on each other.
        needs_tools: Whether what is installed has a say in it. A plan then keeps it even if it is idle.
    """

    name: ClassVar[str] = ""
    hint: ClassVar[str | None] = None
    aim: ClassVar[Aim] = "time"
    may_reorder: ClassVar[bool] = True
    needs_tools: ClassVar[bool] = False
    by_name: ClassVar[dict[str, type["Action"]]] = {}

    def __init_subclass__(cls) -> None:
        Action.by_name[f"{cls.__module__}.{cls.__qualname__}"] = cls

    @abc.abstractmethod
    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        """Needs no estimate. Reports to the context, and returns `jaxpr` itself for no change."""

    def fallbacks(self, jaxpr: ClosedJaxpr, context: Context) -> Iterable["Action"]:
        """Smaller actions, to try one by one if the objective declines this one."""
        return ()

    def resized(self, sizes: Callable[[int], Iterable[int]], finer: int) -> "Action":
        """For the same step on other shapes, in so many times the tiles. `sizes` maps counts of elements."""
        return self


class Finder(abc.ABC):
    """A rewrite with its settings, as a frozen dataclass.

    Attributes:
        is_quick: Whether it may be asked about several versions of a program, or only about the best.
        resort: When a limit adds its stronger settings to those of others, the lowest first. With
            `None` they are tried alone, and others are added to them only if nothing else fits. From 1
            on, one that gains nothing alone is kept for the sake of the others.
    """

    is_quick: ClassVar[bool] = True
    resort: ClassVar[int | None] = None

    @property
    def title(self) -> str:
        return type(self).__name__

    @property
    def is_forced(self) -> bool:
        """Whether its settings ask for the rewrite. Then all of its actions are taken, unpriced."""
        return False

    @abc.abstractmethod
    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterable[Action]:
        """Alternatives, unless it is forced. The context takes why there are none."""

    def after(self, action: Action, before: ClosedJaxpr) -> "Finder | None":
        """The finder that goes on with the turn once this action has changed `before`."""
        return None

    def beside(self, later: "Finder") -> Sequence["Finder"]:
        """The turns of both. What would hinder the next finder may wait for it."""
        return self, later

    def variants(self) -> Sequence["Finder"]:
        """Forced settings, mildest first, for `tune` to time."""
        return ()

    def stronger(self, jaxpr: ClosedJaxpr, estimate: Estimate, aim: float) -> Iterable["Finder"]:
        """Settings that may take the temporaries of `estimate` down towards `aim`, the likeliest first.

        `jaxpr` is the step before any rewrite.
        """
        return ()

    def milder(self) -> Sequence[Sequence["Finder"]]:
        """For each way in which its settings can be eased, the steps of that, the mildest first."""
        return ()


class Forced(Action, Finder):
    """An action that says all by itself, and so is its own finder and its own pass."""

    @property
    def is_forced(self) -> bool:
        return True

    def find(self, jaxpr: ClosedJaxpr, context: Context, objective: Objective) -> Iterable[Action]:
        return [self]

    def stronger(self, jaxpr: ClosedJaxpr, estimate: Estimate, aim: float) -> Iterable[Finder]:
        return [self]

    def run(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        return self.apply(jaxpr, context)


def power_of_two(count: float) -> int:
    """Rounded down, so that near aims share their settings."""
    return 1 << max(int(count), 1).bit_length() - 1
