"""Putting another implementation in the place of attention and of its gradient."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Var, jaxpr_as_fun

from jaxfuse import _jax
from jaxfuse._jax import Atom, AxisName
from jaxfuse._jax.casts import retype
from jaxfuse.analysis.attention import Attention, attentions
from jaxfuse.analysis.attention.scores import NotAttention
from jaxfuse.analysis.attention.views import Labels, View
from jaxfuse.analysis.shardings import Shardings, partitions_of
from jaxfuse.context import Context, on_one_device, shardings_in, target_of
from jaxfuse.ir import Graph, Scope, control, descend, inline_calls, primitives
from jaxfuse.transforms.attention.joining import with_forward_beside_backward
from jaxfuse.transforms.attention.pricing import BACKWARD, FORWARD, priced
from jaxfuse.transforms.preparing.calls import opened
from jaxfuse.transforms.splicing import Edit

_HAVE_RULES = primitives.CUSTOM_DERIVATIVES | {"custom_vmap_call", "remat_opt"}


class Implementation(NamedTuple):
    """`attend` takes the queries, keys and values and then the `extras`, all in their usual order.

    It gets one device's part of each, and must have a gradient. Those with equal `key`s are traced once.
    """

    attend: Callable[..., Any]
    extras: Sequence[View]
    message: str
    key: Hashable = None
    tracing: Callable[[], Any] = contextlib.nullcontext
    share: float = 1  # Of the scores, those that a kernel computes.


def replace_attention(
    jaxpr: ClosedJaxpr,
    context: Context,
    implement: Callable[[Attention, int], Implementation | None],
    matters: Callable[[Sequence[int]], bool],
) -> ClosedJaxpr:
    """`implement` also gets the number of shards. It raises `NotAttention` to decline with a reason.

    `matters` tells by the shape of some scores whether they are worth a look.
    """
    ready = with_forward_beside_backward(jaxpr, target_of(context), matters)
    if ready is None:
        return jaxpr
    shardings, traced = (
        functools.cache(lambda: shardings_in(context, ready)),
        dict[Hashable, _Halves](),
    )

    def replace_in(body: ClosedJaxpr, scope: Scope) -> ClosedJaxpr:
        edit = Edit(graph := Graph(body))
        for found in attentions(graph, _aliases(body, scope), matters):
            try:
                if isinstance(found, NotAttention):
                    raise found
                if context.nested:
                    raise NotAttention(
                        "a transformation around the step may differentiate it", found.eqn
                    )
                split = None if on_one_device(context, scope) else _split(found, scope, shardings())
                if own := implement(found, split.shards if split else 1):
                    _Splice(found, own, split, traced).into(edit)
                    context.applied(own.message, found.eqn)
            except NotAttention as reason:
                context.declined(f"attention stays as it is: {reason}", reason.eqn)
        return edit.finish()

    return jaxpr if (new := descend(ready, replace_in)) is ready else new


def _aliases(body: ClosedJaxpr, scope: Scope) -> dict[Var, Var]:
    if not scope.parents or (view := control(scope.parents[-1])).test is body:
        return {}
    first: dict[tuple[Var, bool], Var] = {}
    pairs = enumerate(zip(view.inputs(view.eqn.invars), body.jaxpr.invars))
    fixed = (
        (at, x, var) for at, (x, var) in pairs if isinstance(x, Var) and at not in view.threaded
    )
    is_split = view.eqn.primitive.name == "shard_map"  # One operand may be split in two ways.
    return (
        {}
        if is_split
        else {v: first.setdefault((x, view.is_stacked_input(at)), v) for at, x, v in fixed}
    )


@dataclasses.dataclass(frozen=True)
class _Split:
    """For each shared axis of the scores, the mesh axes that split it."""

    mesh: Any
    axes: tuple[tuple[AxisName, ...], ...]

    @property
    def all(self) -> tuple[AxisName, ...]:
        return tuple(name for each in self.axes for name in each)

    @property
    def shards(self) -> int:
        return math.prod(self.mesh.shape[name] for name in self.all)

    def spec(self, value: Any) -> jax.P:
        return partitions_of(tuple(own if n > 1 else () for own, n in zip(self.axes, value.shape)))

    def run(self, fun: Callable[..., Any], args: Sequence[Any], specs: Any, out_specs: Any) -> Any:
        """XLA doesn't partition a kernel, so each device gets its own sequences and heads."""
        explicit = {*self.mesh.abstract_mesh.explicit_axes}
        stated = lambda spec: partitions_of(tuple(_only(each, explicit) for each in spec))
        placed = lambda x, spec: jax.sharding.reshard(
            x, jax.NamedSharding(self.mesh.abstract_mesh, stated(spec))
        )
        args = [*map(placed, args, specs)] if explicit else args
        options = {"in_specs": tuple(specs), "out_specs": out_specs, "check_vma": False}
        return jax.shard_map(fun, mesh=self.mesh, **options)(*args)


def _only(entry: Any, names: set[AxisName]) -> tuple[AxisName, ...]:
    return tuple(
        name for name in (entry if isinstance(entry, tuple) else (entry,)) if name in names
    )


def _split(attention: Attention, scope: Scope, shardings: Shardings) -> _Split:
    if scope.shard_maps or not shardings.mesh or not shardings.has_one_mesh:
        raise NotAttention(
            "the shardings of its sequences and heads can't be seen here", attention.eqn
        )
    along = functools.partial(shardings.along, attention.eqn.outvars[0])
    if any(along(axis) for axis in (*attention.groups, attention.query, attention.key)):
        raise NotAttention(
            "one sequence, or the heads of one key, lie on several devices", attention.eqn
        )
    return _Split(shardings.mesh, tuple(map(along, attention.shared)))


class _Halves(NamedTuple):
    """From the inputs to the output and the residuals, and from those and a cotangent to the gradients."""

    forward: ClosedJaxpr
    backward: Callable[[], ClosedJaxpr]


@dataclasses.dataclass(frozen=True)
class _Splice:
    attention: Attention
    own: Implementation
    split: _Split | None
    traced: dict[Hashable, _Halves]

    def into(self, edit: Edit) -> None:
        attention, halves = self.attention, list[_Halves]()
        views = [*(attention.inputs[name] for name in "qkv"), *self.own.extras]
        orders = [*map(attention.order, "qkv"), *[attention.order("scores")] * len(self.own.extras)]
        gradients = [name for name in "qkv" if name in attention.results]
        position = lambda name: attention.graph.producer[attention.results[name].atom]

        def forward(*args: Any) -> list[Any]:
            def local(*own: Any) -> tuple[Any, list[Any]]:
                halves.append(self._halves(own := _invariant(own), bool(gradients)))
                out, *residuals = jaxpr_as_fun(halves[0].forward)(*own)
                return out, [each[None] if self.split else each for each in residuals if gradients]

            usual = list(map(_arranged, args, (view.labels for view in views), orders))
            with _jax.marked_like(attention.eqn):
                if not (split := self.split):
                    return jax.tree.leaves(local(*usual))
                made = split.spec(usual[0]), jax.P(split.all or None)
                return jax.tree.leaves(split.run(local, usual, [*map(split.spec, usual)], made))

        def backward(cotangent: Any, *residuals: Any) -> list[Any]:
            def local(cotangent: Any, *own: Any) -> list[Any]:
                pull_back = halves[0].backward()
                own = (
                    cotangent.astype(pull_back.in_avals[0].dtype),
                    *(x[0] if self.split else x for x in own),
                )
                return jaxpr_as_fun(pull_back)(*_invariant(own))

            usual = _arranged(cotangent, attention.inputs["out"].labels, attention.order("out"))
            with _jax.marked_like(attention.graph.eqns[position(gradients[0])]):
                if not (split := self.split):
                    found = local(usual, *residuals)
                else:
                    specs = [split.spec(usual), *[jax.P(split.all or None)] * len(residuals)]
                    found = split.run(local, [usual, *residuals], specs, specs[0])
                return [self._result(name, found["qkv".index(name)]) for name in gradients]

        # Tracing comes first, so that nothing is changed if it fails.
        _jax.trace(forward, [view.atom.aval for view in views])
        at = position("out") if "out" in attention.results else attention.first
        out, *residuals = edit.emit(forward, [view.atom for view in views], at)
        if "out" in attention.results:
            edit.replace(
                [at], lambda x: [self._result("out", x)], [out], [attention.results["out"].atom]
            )
        if gradients:
            made: list[Atom] = [attention.results[name].atom for name in gradients]
            group = [*map(position, gradients)]
            edit.replace(
                group, backward, [attention.inputs["out"].atom, *residuals], made, min(group)
            )

    def _result(self, name: str, value: Any) -> Any:
        var, labels = self.attention.results[name]
        return _arranged(value, self.attention.order(name), labels).astype(var.aval.dtype)

    def _halves(self, args: Sequence[Any], has_gradient: bool) -> _Halves:
        avals = tuple(map(jax.typeof, args))
        key = self.own.key or self.own.attend, avals, jax.sharding.get_abstract_mesh()
        if key not in self.traced:
            self.traced[key] = _traced(self.own, avals)
        if has_gradient:
            self.traced[key].backward()
        return self.traced[key]


def _traced(own: Implementation, avals: Sequence[Any]) -> _Halves:
    structures: list[Any] = []

    def trace(fun: Callable[..., Any], avals: Sequence[Any]) -> ClosedJaxpr:
        with _settings_for(avals[0]), own.tracing():
            return _without_rules(inline_calls(_jax.trace(fun, avals)))

    def forward(*args: Any) -> list[Any]:
        out, pull_back = jax.vjp(lambda *varied: own.attend(*varied, *args[3:]), *args[:3])
        residuals, structure = jax.tree.flatten(pull_back)
        structures.append(structure)
        return [out, *residuals]

    first = priced(trace(forward, avals), avals, FORWARD * own.share)
    backward = lambda cotangent, *residuals: structures[0].unflatten(residuals)(cotangent)
    second = lambda: priced(trace(backward, first.out_avals), avals, BACKWARD * own.share)
    return _Halves(first, functools.cache(second))


@contextlib.contextmanager
def _settings_for(aval: Any) -> Iterator[None]:
    """Strict promotion is for the user's code. Without `set_mesh`, new arrays would be on no mesh."""
    mesh = jax.sharding.get_abstract_mesh()
    lacks_mesh = mesh.empty and aval.sharding.mesh.explicit_axes
    with (
        jax.sharding.use_abstract_mesh(aval.sharding.mesh if lacks_mesh else mesh),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        _jax.without_varying_checks(),
    ):
        yield


def _without_rules(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """A custom rule would be traced later, when its library no longer knows the device."""
    calls = [at for at, eqn in enumerate(jaxpr.eqns) if eqn.primitive.name in _HAVE_RULES]
    return _without_rules(opened(jaxpr, calls)) if calls else jaxpr


def _invariant(values: Sequence[Any]) -> tuple[Any, ...]:
    """Neither a kernel nor the loop knows of varying axes, and neither holds a collective."""
    whole = map(_unsharded, values)
    return tuple(retype(each, _jax.varying_axes(jax.typeof(each)), frozenset()) for each in whole)


def _unsharded(value: Any) -> Any:
    """On one device, a type may still name explicit axes of length 1."""
    sharding = jax.typeof(value).sharding
    whole = jax.NamedSharding(sharding.mesh, jax.P())
    return jax.sharding.reshard(value, whole) if any(sharding.spec) else value


def _arranged(value: Any, labels: Labels, wanted: Labels) -> Any:
    """An axis that it lacks gets the length 1, and one of that length is dropped."""
    shape = jax.typeof(value).shape
    own = [label for label, n in zip(labels, shape) if n > 1]
    value = lax.squeeze(value, [at for at, n in enumerate(shape) if n == 1])
    value = lax.transpose(value, [own.index(label) for label in wanted if label in own])
    return lax.expand_dims(value, [at for at, label in enumerate(wanted) if label not in own])
