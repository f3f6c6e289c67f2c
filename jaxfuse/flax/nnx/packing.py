"""NNX objects as flat pytrees, and a function of NNX objects as a pure one."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.tree_util import GetAttrKey

from jaxfuse.flax.nnx.options import Donated, Mode
from jaxfuse.flax.nnx.shardings import StatedShardings, broadcast, impose, left_to_impose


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


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Unchanged:
    """In place of a value that the step left alone. `jit` would return a copy of it."""


def filled(values: Iterable[Any], before: Iterable[Any]) -> list[Any]:
    return [_on_device(old) if type(new) is Unchanged else new for new, old in zip(values, before)]


def _on_device(value: Any) -> Any:
    """NumPy weights become arrays, as under `nnx.jit`. Otherwise each call would send them again."""
    return jax.device_put(value.copy()) if isinstance(value, np.ndarray) else value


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


def pack_result(result: Any, out_shardings: Any) -> Any:
    """`result` with `Packed` for its NNX objects, or `result` itself if it has none."""
    tree: Any
    leaves, tree = jax.tree.flatten(result, is_leaf=is_object)
    if not any(map(is_object, leaves)):
        return result
    shardings = left_to_impose(out_shardings, result, is_object)
    with nnx.split_context() as splitting:
        pairs = zip(leaves, shardings)
        return tree.unflatten(_pack(splitting, r, s) if is_object(r) else r for r, s in pairs)


def unpack_result(result: Any) -> Any:
    with nnx.merge_context() as merging:
        return unpack(merging, result)


def unpack(merging: nnx.MergeContext, tree: Any) -> Any:
    def one(leaf: Any) -> Any:
        if not is_packed(leaf):
            return leaf
        return merging.unflatten(leaf.layout.graphdef, list(leaf.values))

    return jax.tree.map(one, tree, is_leaf=is_packed)


def _pack(
    splitting: nnx.SplitContext, node: Any, sharding: Any, placed: Iterable[Any] = ()
) -> Packed:
    impose(node, sharding, placed)
    graphdef, state = splitting.flatten(node)
    return Packed(Layout(graphdef, tuple(state.paths)), list(state.leaves))


def purify(
    fun: Callable[..., Any], stated: StatedShardings, mode: Mode, donated: Donated
) -> Callable[..., tuple[Any, ...]]:
    """`fun` with `Packed` for its NNX objects.

    It returns those objects as `fun` left them, the result of `fun`, and `OnlyValues`.
    """

    @functools.wraps(fun, updated=())
    def pure(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        tree: Any
        result_tree: Any
        leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=is_packed)
        given = {index: leaf for index, leaf in enumerate(leaves) if is_packed(leaf)}
        of_leaves = stated.of_arguments(args, kwargs, is_packed)
        is_donated = broadcast(donated.of_arguments(args, kwargs), (args, kwargs), is_packed)
        with nnx.update_context(tag := object()):
            with nnx.merge_context(tag, True) as merging:
                nodes = unpack(merging, list(given.values()))
            for index, node in zip(given, nodes):
                impose(node, of_leaves[index])
            own, starts = nodes, [each.values for each in given.values()]
            if not mode.updates_graph:
                # A clone keeps changes of structure inside the step. Its Variables are the same.
                own = nnx.clone(nodes, variables=False, graph=True)
                with nnx.split_context() as splitting:  # A stated sharding is no change there.
                    starts = [list(map(raw_value, flatten(splitting, node)[1])) for node in nodes]
            for index, node in zip(given, own):
                leaves[index] = node
            args, kwargs = tree.unflatten(leaves)
            result = fun(*args, **kwargs)
            results, result_tree = jax.tree.flatten(result, is_leaf=is_object)
            with nnx.split_context(tag) as splitting:
                pack = functools.partial(_pack, splitting)
                objects = list(map(pack, nodes, (of_leaves[index] for index in given), starts))
                of_results = stated.of_result(result, is_object)
                results = [pack(r, s) if is_object(r) else r for r, s in zip(results, of_results)]
        # An object that comes back as it went in is what `fuse` recognises as state. The others
        # keep whole Variables for values, which carry their new metadata out.
        for each, (index, before), start in zip(objects, given.items(), starts):
            if each.layout.graphdef == before.layout.graphdef:
                each.layout, each.values = before.layout, list(map(raw_value, each.values))
                if not is_donated[index]:
                    pairs = zip(each.values, start)
                    each.values = [Unchanged() if _is_same(*pair) else pair[0] for pair in pairs]
        only_values = [each.layout for each in objects] == [each.layout for each in given.values()]
        flag = OnlyValues(only_values and not any(map(is_packed, results)))
        return objects, result_tree.unflatten(results), flag

    return pure


def _is_same(value: Any, before: Any) -> bool:
    """A container may have been changed in place, so only an array is known by its identity."""
    return value is before and jax.tree_util.all_leaves([value])
