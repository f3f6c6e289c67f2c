"""Taking the arrays out of NNX objects before a call, and putting the new ones back after it."""

import dataclasses
import weakref
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

from flax import nnx

from jaxfuse import _jax
from jaxfuse.flax.nnx import variables
from jaxfuse.flax.nnx.packing import (
    Layout,
    OnlyValues,
    Packed,
    Unchanged,
    filled,
    flatten,
    raw_value,
    unpack,
)
from jaxfuse.flax.nnx.watch import Watch


@dataclasses.dataclass(frozen=True, eq=False)
class _Identity:
    """Stands for all equal layouts, so that equal models share a compiled program."""

    graphdef: nnx.GraphDef
    settings: dict[Any, Any]


class Binding:
    """The Variables of some NNX objects, valid for as long as only their values change."""

    def __init__(self, objects: Sequence[Any], known: weakref.WeakSet[_Identity]) -> None:
        self.watch = Watch(objects)
        with nnx.split_context() as context:
            layouts, leaves = zip(*(flatten(context, each) for each in objects))
        self._layouts = [
            dataclasses.replace(layout, identity=_identify(layout, self.watch.settings, known))
            for layout in layouts
        ]
        self._parts = [slice(*ends) for ends in pairwise(accumulate(map(len, leaves), initial=0))]
        self._leaves = list(chain.from_iterable(leaves))
        # Under a transformation Flax has to check the trace level of each write.
        self.in_bulk = not _jax.is_nested() and all(map(variables.is_plain, self._leaves))
        self._metadata = [leaf.get_metadata() for leaf in self._leaves] if self.in_bulk else []

    def read(self) -> list[variables.Pickled]:
        return variables.read(self._leaves) if self.in_bulk else []

    def is_current(self, states: list[variables.Pickled]) -> bool:
        return self.watch.unchanged() and variables.metadata_of(states) == self._metadata

    def pack(self, states: list[variables.Pickled]) -> list[Packed]:
        values = variables.values_of(states) if self.in_bulk else [*map(raw_value, self._leaves)]
        return [Packed(layout, values[part]) for layout, part in zip(self._layouts, self._parts)]

    def update(
        self,
        objects: Sequence[Any],
        states: list[variables.Pickled],
        outcome: tuple[Sequence[Packed], Any, OnlyValues],
    ) -> Any:
        """Makes `objects` what the step left them as, and returns the step's result."""
        updated, result, only_values = outcome
        values = chain.from_iterable([each.values for each in updated])
        if only_values.holds and self.in_bulk:
            variables.write(self._leaves, states, filled(values, variables.values_of(states)))
        elif only_values.holds and all(map(variables.is_plain, self._leaves)):
            for variable, value in zip(self._leaves, values):
                if type(value) is not Unchanged:
                    variable.set_raw_value(value)
        else:
            # An equal layout may be that of another model, and hold that model's static attributes.
            for each, own in zip(updated, self.pack(states)):
                if each.layout == own.layout:
                    each.layout, each.values = own.layout, filled(each.values, own.values)
            return _rebuild(objects, updated, result)
        return result


class Bindings:
    """A binding for each group of objects that a step is called with, until one of them dies."""

    def __init__(self) -> None:
        self._known: weakref.WeakSet[_Identity] = weakref.WeakSet()
        self._by_identity: dict[tuple[Any, ...], tuple[Binding, list[Any]]] = {}

    def bind(self, objects: Sequence[Any]) -> tuple[Binding, list[variables.Pickled]]:
        """A current binding, and what it reads now."""
        key = (*map(id, objects), *map(type, objects))
        if not _jax.is_nested() and (entry := self._by_identity.get(key)):
            binding = entry[0]
            if binding.is_current(states := binding.read()):
                return binding, states
            self._by_identity.pop(key, None)
        binding = Binding(objects, self._known)
        modules = [each for each in objects if isinstance(each, nnx.Pytree)]
        # A binding that holds all of its objects, as in a cycle, would keep them alive for good.
        if (
            binding.in_bulk
            and binding.watch.complete
            and not all(map(binding.watch.holds, modules))
        ):
            forget = lambda _: self._by_identity.pop(key, None)
            self._by_identity[key] = binding, [weakref.ref(each, forget) for each in modules]
        return binding, binding.read()


def _identify(layout: Layout, settings: Any, known: weakref.WeakSet[_Identity]) -> _Identity:
    for each in known:
        if (each.settings, each.graphdef) == (settings, layout.graphdef):
            return each
    known.add(identity := _Identity(layout.graphdef, settings))
    return identity


def _rebuild(objects: Sequence[Any], updated: Sequence[Packed], result: Any) -> Any:
    """Flax's own update in place, which follows any change to the graph."""
    with nnx.update_context(tag := object()):
        with nnx.split_context(tag) as splitting:
            for each in objects:
                splitting.flatten(each, with_paths=False)
        with nnx.merge_context(tag, False) as merging:
            return unpack(merging, (updated, result))[1]
