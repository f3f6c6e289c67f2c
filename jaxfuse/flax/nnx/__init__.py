"""A step on NNX objects, which it updates in place."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxfuse.flax.linen import Arguments
from jaxfuse.flax.nnx.binding import Bindings
from jaxfuse.flax.nnx.donation import nnx_state
from jaxfuse.flax.nnx.options import Donated, Mode
from jaxfuse.flax.nnx.packing import is_object, purify, unpack_result
from jaxfuse.flax.nnx.shardings import StatedShardings
from jaxfuse.fuse import fuse
from jaxfuse.report import Report


class ObjectArguments(NamedTuple):
    """A call's leaves and structure, and the NNX objects among the leaves by position."""

    leaves: list[Any]
    tree: Any
    objects: dict[int, Any]

    def with_objects(self, replacements: list[Any]) -> Arguments:
        for index, replacement in zip(self.objects, replacements):
            self.leaves[index] = replacement
        return self.tree.unflatten(self.leaves)


class NnxStep:
    """Serves the calls of a `train_step` that have NNX objects among their arguments."""

    def __init__(
        self,
        fun: Callable[..., Any],
        options: dict[str, Any],
        graph: bool | None,
        graph_updates: bool | None,
    ) -> None:
        if inspect.ismethod(fun) and is_object(fun.__self__):
            raise ValueError(
                f"fun is the bound method {fun.__qualname__}, whose object would not be updated. "
                "Pass the unbound method, and the object as its first argument."
            )
        self.mode = Mode.current(graph, graph_updates)
        self.stated = stated = StatedShardings(fun, options)
        pure = purify(fun, stated, self.mode, Donated(fun, options))
        self.pure = fuse(pure, **(options | stated.jit_options(purified=True)))
        self.pure._programs.state_filter = nnx_state
        self._bindings = Bindings()

    @staticmethod
    def find_objects(args: tuple[Any, ...], kwargs: dict[str, Any]) -> ObjectArguments:
        leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=is_object)
        examples = dict(zip(map(type, leaves), leaves))
        if not (kinds := {kind for kind, leaf in examples.items() if is_object(leaf)}):
            return ObjectArguments(leaves, tree, {})
        objects = {i: leaf for i, leaf in enumerate(leaves) if type(leaf) in kinds}
        return ObjectArguments(leaves, tree, objects)

    def run(self, given: ObjectArguments, pure: Callable[..., Any] | None = None) -> Any:
        # `nnx.cached_partial` raises unless a context takes its cache. The bindings do that job.
        with nnx.update_context(self):
            pass
        roots = list(given.objects.values())
        binding, states = self._bindings.bind(roots)
        args, kwargs = given.with_objects(binding.pack(states))
        return binding.update(roots, states, (pure or self.pure)(*args, **kwargs))

    def explain(self, given: ObjectArguments) -> Report:
        args, kwargs = self._packed(given)
        return self.pure.explain(*args, **kwargs)

    def trace(self, given: ObjectArguments) -> "_OnObjects":
        args, kwargs = self._packed(given)
        run = lambda stage, args, kwargs: self.run(self.find_objects(args, kwargs), stage)
        return _OnObjects(self.pure.trace(*args, **kwargs), run)

    unpacked = staticmethod(unpack_result)

    @staticmethod
    def unpacking(traced: Any) -> "_OnObjects":
        """For a function that returns NNX objects, and takes none."""
        return _OnObjects(traced, lambda stage, args, kwargs: unpack_result(stage(*args, **kwargs)))

    def eval_shape(self, given: ObjectArguments) -> Any:
        clones = nnx.clone(list(given.objects.values()), graph=True)
        cloned = given._replace(objects=dict(zip(given.objects, clones)))
        return self.run(cloned, self.pure.eval_shape)

    def _packed(self, given: ObjectArguments) -> Arguments:
        binding, states = self._bindings.bind(list(given.objects.values()))
        return given.with_objects(binding.pack(states))


class _OnObjects:
    """A traced, lowered or compiled NNX step. Once compiled, it takes and updates NNX objects."""

    def __init__(self, stage: Any, run: Callable[..., Any]) -> None:
        self._stage, self._run = stage, run

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def lower(self, **options: Any) -> "_OnObjects":
        return _OnObjects(self._stage.lower(**options), self._run)

    def compile(self, *args: Any, **options: Any) -> "_OnObjects":
        return _OnObjects(self._stage.compile(*args, **options), self._run)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._stage, args, kwargs)
