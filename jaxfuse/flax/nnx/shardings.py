"""What `in_shardings` and `out_shardings` say about NNX objects."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

from jaxfuse.flax.placement import constrain


class StatedShardings:
    """As under `nnx.jit`, an object keeps the sharding that is stated for it as an argument.

    `jit` can't match the filters of an `nnx.StateSharding`, so those are imposed inside the step.
    """

    def __init__(self, fun: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._inputs, self._outputs = options.get("in_shardings"), options.get("out_shardings")
        self._static = set() if self._inputs is None else _static_positions(fun, options)

    def jit_options(self, *, purified: bool) -> dict[str, Any]:
        """The shardings for `jit` of the step, or of what `purify` makes of it."""
        stated = {"in_shardings": self._inputs, "out_shardings": self._outputs}
        if purified and self._outputs is not None:
            stated["out_shardings"] = (None, self._outputs, None)
        return {
            name: jax.tree.map(lambda s: None if isinstance(s, nnx.StateSharding) else s, prefix)
            for name, prefix in stated.items()
            if prefix is not None
        }

    def of_arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], is_leaf: Callable[[Any], bool]
    ) -> list[Any]:
        """A sharding or `None` for each leaf of `(args, kwargs)`."""
        prefix = self._inputs
        if isinstance(prefix, tuple | list):
            dynamic = iter(prefix)
            prefix = tuple(
                None if {index, index - len(args)} & self._static else next(dynamic)
                for index in range(len(args))
            )
        return _broadcast((prefix, None), (args, kwargs), is_leaf)

    def of_result(self, result: Any, is_leaf: Callable[[Any], bool]) -> list[Any]:
        return _broadcast(self._outputs, result, is_leaf)

    @staticmethod
    def impose(node: Any, sharding: Any) -> None:
        if sharding is None:
            return
        for path, variable in nnx.iter_graph(node, graph=True):
            if isinstance(variable, nnx.Variable):
                by_filter = isinstance(sharding, nnx.StateSharding)
                own = sharding.map_prefix(path, variable) if by_filter else sharding
                variable.set_raw_value(constrain(variable.get_raw_value(), own))


def _broadcast(prefix: Any, tree: Any, is_leaf: Callable[[Any], bool]) -> list[Any]:
    structure: Any
    shardings, structure = jax.tree.flatten(prefix, is_leaf=lambda node: node is None)
    return [
        sharding
        for sharding, subtree in zip(shardings, structure.flatten_up_to(tree))
        for _ in jax.tree.leaves(subtree, is_leaf=is_leaf)
    ]


def _static_positions(fun: Callable[..., Any], options: Mapping[str, Any]) -> set[int]:
    numbers, names = options.get("static_argnums"), options.get("static_argnames")
    if numbers is not None:
        return {numbers} if isinstance(numbers, int) else set(numbers)
    if names is None:
        return set()
    names = {names} if isinstance(names, str) else set(names)
    return {i for i, name in enumerate(inspect.signature(fun).parameters) if name in names}
