"""The same on public `jax.jit`: one `jit` traces the function, and another runs the rewritten jaxpr.

`jit` donates only whole arguments, so the second takes the leaves one by one. Every call goes through
Python, and JAX pairs donated buffers with results by shape and order.
"""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import Var

from jaxfuse._jax.dispatch.call import Call, Dispatcher, Jit, Program, Serve, explaining_bad_leaves

_STATIC = "static_argnums", "static_argnames"
# The second `jit` is given these for each leaf.
_BY_ARGUMENT = {*_STATIC, "donate_argnums", "donate_argnames", "in_shardings"}


class PublicJit(Jit):
    def __init__(self, fun: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__(fun, options)
        self.static_positions = _static_positions(fun, *map(options.get, _STATIC))
        self.runners: weakref.WeakKeyDictionary[Program, Any] = weakref.WeakKeyDictionary()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return _PublicCall(self, args, kwargs)

    def dispatcher(self, serve: Serve) -> Dispatcher:
        return _PublicDispatcher(self, serve)


class _PublicDispatcher:
    def __init__(self, jit: PublicJit, serve: Serve) -> None:
        self._jit, self._serve = jit, serve
        self._signatures: set[Hashable] = set()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:
            return self._jit.jitted(*args, **kwargs)
        call = self._jit.call(args, kwargs)
        result, _ = self._serve(call)
        self._signatures.add((call.program.jaxpr, call.in_shardings))
        return result

    def _cache_size(self) -> int:
        return len(self._signatures)


class _PublicCall(Call):
    def __init__(self, jit: PublicJit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._jit, options = jit, jit.options
        with explaining_bad_leaves():
            traced = jit.jitted.trace(*args, **kwargs)
        jaxpr, self.name = traced.jaxpr, traced.fun_name
        self.in_tree, self.out_tree = traced.in_tree, traced.out_tree
        self.keeps_unused = options.get("keep_unused", False)
        static = {at % len(args) for at in jit.static_positions if -len(args) <= at < len(args)}
        positional = tuple(arg for at, arg in enumerate(args) if at not in static)
        named = {name: kwargs[name] for name in traced.args_info[1]}
        leaves = self.in_tree.flatten_up_to((positional, named))

        def apply(positional: Sequence[Any], named: dict[str, Any]) -> Any:
            given = iter(positional)
            merged = (arg if at in static else next(given) for at, arg in enumerate(args))
            plain = jax.jit(jit.fun, **{k: v for k, v in options.items() if k in _STATIC})
            return plain(*merged, **kwargs | named)

        count = len(jaxpr.in_avals) - len(leaves)
        self._closed_over = _closed_over(apply, positional, named)[:count] if count else []
        self.leaves = [*self._closed_over, *leaves]
        self._arg_names = (jaxpr.jaxpr.debug_info.arg_names or [""] * len(self.leaves))[count:]
        stated = options.get("in_shardings")
        stated = tuple(stated) if isinstance(stated, list) else stated
        self._formats = [None] * count + _for_each_leaf((stated, None), self.in_tree)
        self._stated_in = list(map(_sharding_of, self._formats))
        self._stated_out = list(
            map(_sharding_of, _for_each_leaf(options.get("out_shardings"), self.out_tree))
        )
        donated = [info.donated for info in self.in_tree.flatten_up_to(traced.args_info)]
        compiler_options = tuple((options.get("compiler_options") or {}).items())
        self.program = Program(jaxpr, (False,) * count + tuple(donated), compiler_options)

    def _runner(self, program: Program) -> Any:
        if program not in self._jit.runners:
            options = {k: v for k, v in self._jit.options.items() if k not in _BY_ARGUMENT}
            options["compiler_options"] = dict(program.compiler_options)
            options["donate_argnums"] = [at for at, given in enumerate(program.donated) if given]
            if "in_shardings" in self._jit.options:
                options["in_shardings"] = tuple(self._formats)
            jaxpr, results = program.jaxpr, self.out_tree

            def rewritten(*leaves: Any) -> Any:
                return results.unflatten(jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *leaves))

            rewritten.__name__ = self.name
            self._jit.runners[program] = jax.jit(rewritten, **options)
        return self._jit.runners[program]

    def trace(self, program: Program) -> Any:
        return _OnTrees(self._runner(program).trace(*self.leaves), self.in_tree, self._closed_over)

    def run(self, program: Program, leaves: Sequence[Any]) -> tuple[Any, Any]:
        return self._runner(program)(*leaves), None


class _OnTrees:
    """A traced, lowered or compiled function of leaves, as one of the original arguments."""

    _BY_LEAF = frozenset({"args_info", "in_avals", "input_formats", "input_shardings"})

    def __init__(self, stage: Any, in_tree: Any, closed_over: Sequence[Any]) -> None:
        self._stage, self.in_tree, self._closed_over = stage, in_tree, closed_over

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._stage, name)
        if name in self._BY_LEAF:
            return self.in_tree.unflatten(value[0][len(self._closed_over) :])
        return value

    def lower(self, **options: Any) -> "_OnTrees":
        return _OnTrees(self._stage.lower(**options), self.in_tree, self._closed_over)

    def compile(self, *args: Any, **options: Any) -> "_OnTrees":
        return _OnTrees(self._stage.compile(*args, **options), self.in_tree, self._closed_over)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        if tree != self.in_tree:
            raise TypeError(f"the function was compiled for {self.in_tree}, but got {tree}")
        return self._stage(*self._closed_over, *leaves)


def _static_positions(fun: Callable[..., Any], numbers: Any, names: Any) -> list[int]:
    """As `jit` infers them: names count only if no numbers are given."""
    if numbers is not None:
        return [numbers] if isinstance(numbers, int) else list(numbers)
    names = {names} if isinstance(names, str) else set(names or ())
    with contextlib.suppress(TypeError, ValueError):  # Some built-in functions have no signature.
        parameters = enumerate(inspect.signature(fun).parameters.values())
        return [at for at, p in parameters if p.name in names and p.kind is p.POSITIONAL_OR_KEYWORD]
    return []


def _closed_over(apply: Callable[..., Any], *args: Any) -> list[Any]:
    """The operands that the `jit` in `apply` gets besides its arguments, which come last."""
    outer = jax.make_jaxpr(apply)(*args)
    values = dict(zip(outer.jaxpr.constvars, outer.consts))
    return [values.get(x) if isinstance(x, Var) else x.val for x in outer.eqns[-1].invars]


def _for_each_leaf(prefix: Any, tree: Any) -> list[Any]:
    entries, structure = jax.tree.flatten(prefix, is_leaf=lambda entry: entry is None)
    parts = structure.flatten_up_to(tree.unflatten(range(tree.num_leaves)))  # type: ignore[attr-defined]
    return [entry for entry, part in zip(entries, parts) for _ in jax.tree.leaves(part)]


def _sharding_of(stated: Any) -> Any:
    stated = getattr(stated, "sharding", stated)  # A `Format` has a layout too.
    if isinstance(stated, jax.P):
        return jax.NamedSharding(jax.sharding.get_abstract_mesh(), stated)
    return stated
