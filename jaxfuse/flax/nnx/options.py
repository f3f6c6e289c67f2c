"""What the options of `nnx.jit` say: its mode, and which arguments are static or donated."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

from flax.nnx import graphlib


@dataclasses.dataclass(frozen=True)
class Mode:
    """`updates_graph` is whether a step's changes to anything but Variables reach the caller."""

    graph: bool
    updates_graph: bool

    @classmethod
    def current(cls, graph: bool | None, graph_updates: bool | None) -> "Mode":
        """`None` stands for Flax's setting when the step is made."""
        if graph is None:
            graph = graphlib.set_graph_mode.current_value()
        if graph_updates is None:
            setting = getattr(graphlib, "set_graph_updates", None)  # The oldest Flax has none.
            graph_updates = setting is None or setting.current_value()
        return cls(graph, graph and graph_updates)


class Named:
    """The arguments that `KIND_argnums` and `KIND_argnames` name. As in `jit`, one implies the other."""

    def __init__(self, fun: Callable[..., Any], options: Mapping[str, Any], kind: str) -> None:
        numbers, names = options.get(f"{kind}_argnums"), options.get(f"{kind}_argnames")
        self._numbers: set[Any] = {numbers} if isinstance(numbers, Integral) else set(numbers or ())
        self._names = {names} if isinstance(names, str) else set(names or ())
        if (numbers is None) != (names is None):
            for number, name in enumerate(_parameters(fun)):
                if number in self._numbers or name in self._names:
                    self._numbers.add(number)
                    self._names.add(name)

    def has_position(self, index: int, count: int) -> bool:
        return not self._numbers.isdisjoint({index, index - count})

    def has_name(self, name: str) -> bool:
        return name in self._names


class Donated:
    """Which NNX arguments give up their arrays, and so need new ones even where nothing changed."""

    def __init__(self, fun: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._all, self._named = bool(options.get("donate")), Named(fun, options, "donate")

    def of_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A prefix of `(args, kwargs)`."""
        positional = tuple(self._named.has_position(i, len(args)) for i in range(len(args)))
        return self._all or (positional, {name: self._named.has_name(name) for name in kwargs})


def _parameters(fun: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(fun).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
