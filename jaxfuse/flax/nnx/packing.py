"""NNX objects as flat pytrees, and a function of NNX objects as a pure one."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx
from jax.tree_util import GetAttrKey

from jaxfuse.flax.nnx.shardings import StatedShardings


@dataclasses.dataclass(frozen=True)
class Layout:
    """All of an NNX object but its arrays. `jit` compares only `identity`, which is cheap."""

    graphdef: nnx.GraphDef = dataclasses.field(compare=False)
    paths: tuple[tuple[Any, ...], ...] = dataclasses.field(compare=False)
    identity: object = dataclasses.field(default_factory=object)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(eq=False)
class Packed:
    """An NNX object, less what it shares with the objects packed before it."""

    layout: Layout
    values: Sequence[Any]

    def tree_flatten(self) -> tuple[Sequence[Any], Layout]:
        return self.values, self.layout

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Layout]:
        keys = [GetAttrKey(".".join(map(str, path)) or "value") for path in self.layout.paths]
        return list(zip(keys, self.values)), self.layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, values: Sequence[Any]) -> "Packed":
        return cls(layout, values)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class OnlyValues:
    """Whether the step changed nothing but values, and returned no NNX object."""

    holds: bool


@functools.lru_cache(maxsize=1024)
def _is_object_type(kind: type) -> bool:
    return issubclass(kind, nnx.Pytree | nnx.Variable)


def is_object(node: Any) -> bool:
    """Whether NNX tracks `node` by its identity."""
    return _is_object_type(type(node))  # type: ignore[arg-type]


def is_packed(node: Any) -> bool:
    return isinstance(node, Packed)


def flatten(context: nnx.SplitContext, node: Any) -> tuple[Layout, list[Any]]:
    """The layout of `node`, and its Variables and bare arrays."""
    graphdef, state = context.flatten(node)
    # Each node names itself as its origin, as it does in an object that the step has left alone.
    return Layout(graphdef.with_same_outer_index(), tuple(state.paths)), list(state.leaves)


def raw_value(leaf: Any) -> Any:
    return leaf.get_raw_value() if isinstance(leaf, nnx.Variable) else leaf


def purify(fun: Callable[..., Any], stated: StatedShardings) -> Callable[..., tuple[Any, ...]]:
    """`fun` with `Packed` for its NNX objects.

    It returns those objects as `fun` left them, the result of `fun`, and `OnlyValues`.
    """

    @functools.wraps(fun, updated=())
    def pure(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        tree: Any
        result_tree: Any
        leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=is_packed)
        places = [index for index, leaf in enumerate(leaves) if is_packed(leaf)]
        layouts = [leaves[index].layout for index in places]
        of_leaves = stated.of_arguments(args, kwargs, is_packed)
        with nnx.update_context(tag := object()):
            with nnx.merge_context(tag, True) as merging:
                for index, layout in zip(places, layouts):
                    leaves[index] = merging.unflatten(layout.graphdef, list(leaves[index].values))
                    stated.impose(leaves[index], of_leaves[index])
            args, kwargs = tree.unflatten(leaves)
            result = fun(*args, **kwargs)
            results, result_tree = jax.tree.flatten(result, is_leaf=is_object)
            with nnx.split_context(tag) as splitting:

                def pack(node: Any, sharding: Any) -> Packed:
                    stated.impose(node, sharding)
                    graphdef, state = splitting.flatten(node)
                    return Packed(Layout(graphdef, tuple(state.paths)), list(state.leaves))

                objects = [pack(leaves[index], of_leaves[index]) for index in places]
                of_results = stated.of_result(result, is_object)
                results = [pack(r, s) if is_object(r) else r for r, s in zip(results, of_results)]
        # An object that comes back as it went in is what `fuse` recognises as state. The others
        # keep whole Variables for values, which carry their new metadata out.
        for each, layout in zip(objects, layouts):
            if each.layout.graphdef == layout.graphdef:
                each.layout, each.values = layout, list(map(raw_value, each.values))
        only_values = [each.layout for each in objects] == layouts
        flag = OnlyValues(only_values and not any(map(is_packed, results)))
        return objects, result_tree.unflatten(results), flag

    return pure
