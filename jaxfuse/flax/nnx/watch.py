"""Noticing that a graph of NNX objects has changed, without walking it again."""

import dataclasses
import types
from collections.abc import MutableMapping, Sequence
from itertools import chain
from operator import is_
from typing import Any

import jax
import numpy as np
from flax import nnx

_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
_ATOMS = (types.NoneType, int, float, str, type, types.FunctionType)


class Watch:
    """Every mutable container below some objects, and what each held.

    It refers to the objects' attributes but not to the objects, unless one is below another.

    Attributes:
        settings: By path, what plain containers hold besides arrays and NNX objects. A `GraphDef`
            shares static containers with the model, so it can't tell that one was changed in place.
        complete: Whether every container could be watched.
    """

    def __init__(self, roots: Sequence[Any]) -> None:
        self.settings: dict[tuple[Any, ...], Any] = {}
        self.complete = True
        self._dicts: list[dict[Any, Any]] = []
        self._collections: list[Any] = []
        self._visited: set[int] = set()
        for index, root in enumerate(roots):
            self._visit(root, (index,), is_setting=False)
        self._views = [*self._dicts, *map(dict.values, self._dicts), *self._collections]
        self._sizes = list(map(len, self._views))
        self._contents = list(chain.from_iterable(self._views))
        self._modules = [each for each in self._contents if isinstance(each, nnx.Pytree)]
        self._types = list(map(type, self._modules))

    def unchanged(self) -> bool:
        """Runs in C. It compares identities, since `==` on Variables compares their arrays."""
        return (
            list(map(len, self._views)) == self._sizes
            and all(map(is_, chain.from_iterable(self._views), self._contents))
            and list(map(type, self._modules)) == self._types
        )

    def holds(self, root: Any) -> bool:
        return any(each is root for each in self._modules)

    def _visit(self, value: Any, path: tuple[Any, ...], is_setting: bool) -> None:
        if isinstance(value, _ATOMS):
            if is_setting:
                self.settings[path] = type(value), value
        elif isinstance(value, nnx.Variable):
            for name, each in value.get_metadata().items():
                self._visit(each, (*path, name), is_setting=False)
        elif isinstance(value, dict):
            self._visit_dict(value, path, is_setting=True)
        elif isinstance(value, list | tuple):
            if isinstance(value, list):
                self._collections.append(value)
            for index, each in enumerate(value):
                self._visit(each, (*path, index), is_setting or isinstance(value, list))
        elif isinstance(value, set):
            self._collections.append(value)
            self.settings[path] = frozenset(value)
        elif not isinstance(value, _ARRAYS):
            self._visit_object(value, path, is_setting)

    def _visit_object(self, value: Any, path: tuple[Any, ...], is_setting: bool) -> None:
        is_container = (
            isinstance(value, nnx.Pytree | MutableMapping | types.SimpleNamespace)
            or dataclasses.is_dataclass(value)
            or not jax.tree_util.all_leaves([value])
        )
        if not is_container:
            if is_setting:
                self.settings[path] = value
        elif not hasattr(value, "__dict__"):
            self.complete &= not jax.tree.leaves(value)
        elif id(value) not in self._visited:
            self._visited.add(id(value))
            self._visit_dict(vars(value), path, is_setting=not isinstance(value, nnx.Pytree))

    def _visit_dict(self, entries: dict[Any, Any], path: tuple[Any, ...], is_setting: bool) -> None:
        self._dicts.append(entries)
        for key in sorted(entries, key=str):
            self._visit(entries[key], (*path, key), is_setting)
