"""`make_train_step`: a data-parallel, accumulating step from a loss function."""

import functools
import logging
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training.train_state import TrainState
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxfuse import _jax
from jaxfuse.arguments import check_choice, check_count
from jaxfuse.context import Finding
from jaxfuse.flax.gradients import Gradient, Note
from jaxfuse.flax.linen import Arguments
from jaxfuse.flax.placement import as_shape, constrain, place
from jaxfuse.flax.step import TrainStep
from jaxfuse.report import Report, with_section
from jaxfuse.report.locations import describe_line

logger = logging.getLogger("jaxfuse")


def make_train_step(
    loss_fn: Callable[..., Any],
    *,
    mesh: Mesh | None = None,
    accumulate: int = 1,
    weight_fn: Callable[[Any], Any] | None = None,
    shard_optimizer: bool = False,
    has_aux: bool = False,
    **fuse_options: Any,
) -> TrainStep:
    """Builds `step(state, batch) -> (state, metrics)` for a linen `TrainState`.

    Without `weight_fn`, the loss, the gradient and `aux` are those of `loss_fn` on the whole batch.

    Args:
        loss_fn: `loss_fn(params, batch)` returns a scalar. `step(state, batch, key)` calls
            `loss_fn(params, batch, key)`.
        mesh: Axis 0 of each leaf of the batch is split over all of its axes.
        accumulate: The number of microbatches on each device. They are summed in float32. Work
            that can't be split runs on the whole batch, and `explain` names its line.
        weight_fn: With it, `loss_fn` is called on each microbatch, with a key of its own, and the
            results are averaged. `weight_fn(microbatch)` is the weight, such as the count of real
            tokens. One of weight zero adds nothing.
        shard_optimizer: Whether to shard the optimizer's state over `mesh`.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
        **fuse_options: Whatever `fuse` takes, such as `donate=True`.

    Returns:
        The step, with `.explain`, `.trace`, `.lower` and `.eval_shape`. Its `metrics` has `"loss"`
        and, with `has_aux`, `"aux"`.
    """
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be callable, but got {loss_fn!r}")
    if not (weight_fn is None or callable(weight_fn)):
        raise TypeError(f"weight_fn must be callable, but got {weight_fn!r}")
    if not (mesh is None or (isinstance(mesh, Mesh) and not mesh.empty)):
        raise TypeError(f"mesh must be a jax.sharding.Mesh with devices, but got {mesh!r}")
    check_count("accumulate", accumulate)
    check_choice("shard_optimizer", shard_optimizer, False, True)
    check_choice("has_aux", has_aux, False, True)
    if shard_optimizer and mesh is None:
        raise ValueError("shard_optimizer=True needs a mesh to shard over, but mesh is None")
    if mesh is not None and set(mesh.axis_types) not in ({AxisType.Auto}, {AxisType.Explicit}):
        raise ValueError(
            f"mesh must have only Auto or only Explicit axes, but has {mesh.axis_types}"
        )
    gradient = Gradient(loss_fn, weight_fn, has_aux, int(accumulate), mesh)
    return BuiltStep(gradient, shard_optimizer, fuse_options)


class BuiltStep(TrainStep):
    """The step of `make_train_step`. It puts its arguments on the mesh by itself."""

    def __init__(self, gradient: Gradient, shard_optimizer: bool, options: Any) -> None:
        super().__init__(_step(gradient, shard_optimizer, _warn), options)
        self._gradient, self._shard_optimizer = gradient, shard_optimizer
        self._last_state: Callable[[], Any] = lambda: None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._settled(args, kwargs)
        state, metrics = self._plain(*args, **kwargs)
        self._has_run, self._last_state = True, weakref.ref(state)
        return state, metrics

    def __reduce__(self) -> tuple[Any, ...]:
        return BuiltStep, (self._gradient, self._shard_optimizer, self._options)

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """As on `fuse`. The report also says how the batch was split."""
        report = super().explain(*args, **kwargs)
        # A trace that `jit` has cached tells nothing, so this one is made afresh.
        findings: list[Finding] = []
        step = _step(self._gradient, self._shard_optimizer, findings.append)
        jax.eval_shape(step, *self._settled_shapes(args, kwargs)[0])
        return with_section(report, "make_train_step", findings)

    def _settled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        state, batch, key = _by_name(*args, **kwargs)
        mesh = self._gradient.mesh
        if mesh is not None and not (self._has_in_shardings or _jax.is_nested()):
            _check(self._gradient, state, batch)
            shardings = functools.partial(_shardings, mesh, self._shard_optimizer)
            if state is not self._last_state():
                state = place(state, shardings(state, None, None)[0])
            batch, key = place((batch, key), shardings(None, batch, key)[1:])
        return super()._settled((state, batch) if key is None else (state, batch, key), {})

    def _settled_shapes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if not _jax.is_nested():  # Placing shapes moves no data, and suits compile-only devices.
            args, kwargs = jax.tree.map(as_shape, (args, kwargs))
        return self._settled(args, kwargs)

    def _inspect(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = self._settled_shapes(args, kwargs)
        return getattr(self._plain, method)(*args, **kwargs)


def _step(gradient: Gradient, shard_optimizer: bool, note: Note) -> Callable[..., Any]:
    def update(state: TrainState, batch: Any, key: Any) -> tuple[TrainState, Any]:
        grads, metrics = gradient(state.params, batch, key, note)
        return state.apply_gradients(grads=grads), metrics

    def step(state: TrainState, batch: Any, key: Any = None) -> tuple[TrainState, Any]:
        _check(gradient, state, batch)
        if (mesh := gradient.mesh) is None:
            return update(state, batch, key)
        shardings = _shardings(mesh, shard_optimizer, state, batch, key)
        everywhere = NamedSharding(mesh, jax.P())
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            arguments = jax.tree.map(constrain, (state, batch, key), shardings)
            # The loss and the update are written on whole arrays, and what isn't split by hand is
            # partitioned by the compiler. So what spans a sharded leaf, such as a norm, stays right.
            if mesh.explicit_axes:
                placed = shardings[0], everywhere
                return jax.sharding.auto_axes(update, out_sharding=placed)(*arguments)
            state, metrics = update(*arguments)
            metrics = jax.tree.map(lambda leaf: constrain(leaf, everywhere), metrics)
            return jax.tree.map(constrain, state, shardings[0]), metrics

    return step


def _warn(finding: Finding) -> None:
    """What `accumulate` or a mesh can't do is said at once: the step may not fit."""
    if finding.kind == "declined":
        line = f", at {describe_line(finding.line)}" if finding.line else ""
        logger.warning("make_train_step: %s%s. Hint: %s.", finding.message, line, finding.hint)


def _by_name(state: Any, batch: Any, key: Any = None) -> tuple[Any, Any, Any]:
    return state, batch, key


def _shardings(mesh: Mesh, shard_optimizer: bool, state: Any, batch: Any, key: Any) -> Any:
    """A sharding for each leaf of the state, the batch and the key."""
    everywhere = NamedSharding(mesh, jax.P())

    def split(axis: int | None) -> NamedSharding:
        if axis is None:
            return everywhere
        return NamedSharding(mesh, jax.P(*[None] * axis, mesh.axis_names))

    def split_where_even(leaf: Any) -> NamedSharding:
        even = (axis for axis, size in enumerate(np.shape(leaf)) if size and size % mesh.size == 0)
        return split(next(even, None))

    of_state, of_key = jax.tree.map(lambda _: everywhere, (state, key))
    if shard_optimizer and state is not None:
        of_state = of_state.replace(opt_state=jax.tree.map(split_where_even, state.opt_state))
    return of_state, jax.tree.map(lambda _: split(0), batch), of_key


def _check(gradient: Gradient, state: Any, batch: Any) -> None:
    if not all(hasattr(state, name) for name in ("params", "opt_state", "apply_gradients")):
        raise TypeError(f"state must be a TrainState, but got a {type(state).__name__}")
    devices = 1 if gradient.mesh is None else gradient.mesh.size
    divisor = devices * gradient.accumulate
    if divisor == 1 and gradient.mesh is None:
        return
    if isinstance(state.params, Mapping) and OVERWRITE_WITH_GRADIENT in state.params:
        raise ValueError(
            f"state.params has FP8 statistics under {OVERWRITE_WITH_GRADIENT!r}, which can't be "
            "averaged over microbatches or devices. Write the step out and use train_step."
        )
    for path, leaf in jax.tree.leaves_with_path(batch):
        shape = np.shape(leaf)
        if not shape or shape[0] % divisor or not shape[0]:
            problem = f"has size {shape[0]} on axis 0" if shape else "is a scalar with no axis 0"
            raise ValueError(
                f"batch{jax.tree_util.keystr(path)} {problem}, which can't be split into {divisor} "
                f"equal parts ({devices} devices x accumulate={gradient.accumulate})"
            )
