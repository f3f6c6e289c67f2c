"""What `in_shardings` and `out_shardings` say about NNX objects."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from flax import nnx
from flax.nnx import extract

from jaxfuse.flax.nnx.options import Named
from jaxfuse.flax.placement import constrain

# What `nnx.prefix(..., graph=True)` makes of an object. The oldest Flax has none.
_TREE_STATE: Any = getattr(extract, "TreeState", ())


class StatedShardings:
    """As under `nnx.jit`, an object keeps the sharding that is stated for it as an argument.

    `jit` can't match filters, or an object with a sharding for each leaf, against a packed object.
    So those are imposed inside the step.
    """

    def __init__(self, fun: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._inputs, self._outputs = options.get("in_shardings"), options.get("out_shardings")
        self._static = Named(fun, options, "static")

    def jit_options(self, *, purified: bool) -> dict[str, Any]:
        """The shardings for `jit` of the step, or of what `purify` makes of it."""
        stated = {"in_shardings": self._inputs, "out_shardings": self._outputs}
        if purified and self._outputs is not None:
            stated["out_shardings"] = (None, self._outputs, None)
        plain = lambda each: None if _is_for_an_object(each) else each
        return {
            name: jax.tree.map(plain, prefix, is_leaf=_is_for_an_object)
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
                None if self._static.has_position(index, len(args)) else next(dynamic)
                for index in range(len(args))
            )
        return broadcast((prefix, None), (args, kwargs), is_leaf)

    def of_result(self, result: Any, is_leaf: Callable[[Any], bool]) -> list[Any]:
        return left_to_impose(self._outputs, result, is_leaf)


def left_to_impose(out_shardings: Any, result: Any, is_leaf: Callable[[Any], bool]) -> list[Any]:
    """For each leaf of a result, what `out_shardings` says that `jit` can't heed by itself."""
    stated = broadcast(out_shardings, result, is_leaf)
    return [each if _is_for_an_object(each) else None for each in stated]


def broadcast(prefix: Any, tree: Any, is_leaf: Callable[[Any], bool]) -> list[Any]:
    """For each leaf of `tree`, the leaf of `prefix` that covers it."""
    structure: Any
    stops = lambda node: node is None or _is_for_an_object(node)
    settings, structure = jax.tree.flatten(prefix, is_leaf=stops)
    return [
        setting
        for setting, subtree in zip(settings, structure.flatten_up_to(tree))
        for _ in jax.tree.leaves(subtree, is_leaf=is_leaf)
    ]


def impose(node: Any, stated: Any, placed: Iterable[Any] = ()) -> None:
    """Gives the Variables of an object their stated shardings. The values in `placed` have theirs."""
    if stated is None:
        return
    sharding_at, skipped = _by_path(stated), set(map(id, placed))
    for path, variable in nnx.iter_graph(node, graph=True):
        if isinstance(variable, nnx.Variable) and id(variable.get_raw_value()) not in skipped:
            own = sharding_at(path, variable)
            variable.set_raw_value(constrain(variable.get_raw_value(), own))


def _is_for_an_object(node: Any) -> bool:
    return isinstance(node, (nnx.StateSharding, nnx.Pytree, nnx.Variable, _TREE_STATE))


def _by_path(stated: Any) -> Callable[[tuple[Any, ...], nnx.Variable], Any]:
    if isinstance(stated, nnx.StateSharding):
        return stated.map_prefix
    tree = stated.state if isinstance(stated, _TREE_STATE) else stated
    stops = lambda node: node is None or isinstance(node, nnx.Variable)
    shardings = {
        tuple(jax.tree_util.keystr((key,), simple=True) for key in keys): leaf
        for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf=stops)
    }

    def sharding_at(path: tuple[Any, ...], _: nnx.Variable) -> Any:
        names = tuple(map(str, path))
        for length in range(len(names) + 1):
            if names[:length] in shardings:
                leaf = shardings[names[:length]]
                return leaf.get_raw_value() if isinstance(leaf, nnx.Variable) else leaf
        raise ValueError(
            f"in_shardings or out_shardings has a {type(stated).__name__} with no sharding for "
            f"the Variable {'.'.join(names)}"
        )

    return sharding_at
