"""`jit`'s own C++ dispatcher, around a cache miss of ours. All of this is private in JAX."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src import pjit, traceback_util, tree_util
from jax._src.interpreters import pxla
from jax._src.lib import _jax as jaxlib
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxfuse import _jax
from jaxfuse._jax.dispatch.call import Call, Dispatcher, Jit, Program, Serve, explaining_bad_leaves


class PrivateJit(Jit):
    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return _PrivateCall(self.jitted, args, kwargs)

    def dispatcher(self, serve: Serve) -> Dispatcher:
        info = self.jitted._jit_info

        @traceback_util.api_boundary
        def cache_miss(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
            if jax.no_tracing.value:
                raise RuntimeError(
                    f"re-tracing function {info.fun_sourceinfo} for `fuse`, but 'no_tracing' is set"
                )
            result, fast_path = serve(self.call(args, kwargs))
            return result, *(fast_path or (None, False))

        dispatching: Any = jaxlib.pjit(
            getattr(self.fun, "__name__", "fused"),
            self.fun,
            cache_miss,
            info.static_argnums,
            info.static_argnames,
            pxla.JitGlobalCppCacheKeys(),
            tree_util.dispatch_registry,
            pxla.cc_shard_arg,
            jaxlib.PjitFunctionCache(),
        )
        dispatching._fun = self.fun  # What `debug_nans` runs again to find the line at fault.
        return dispatching


def check() -> None:
    """Raises unless a small call gets through. It is only traced, and so needs no device."""

    def serve(call: Call) -> tuple[Any, Any]:
        traced = call.trace(call.program)
        described = call.input_names, call.program.donated, traced.jaxpr.out_avals[0].shape
        if described != (("x",), (True,), (2, 2)) or any((*call.in_shardings, *call.out_shardings)):
            raise TypeError(f"a call is described as {described}")
        return call.run(call.program, call.leaves)

    options = {"static_argnums": 1, "donate_argnums": 0}
    stacked = PrivateJit(lambda x, n: {"y": jax.lax.broadcast(x, (n,))}, options).dispatcher(serve)
    with jax.no_tracing(False), jax.disable_jit(False):
        result = jax.eval_shape(lambda x: stacked(x, 2), np.ones(2, np.float32))
    if result["y"].shape != (2, 2) or stacked._cache_size() > 1:
        raise TypeError(f"a call returns {result}")


class _PrivateCall(Call):
    def __init__(self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._jitted, self._args, self._kwargs = jitted, args, kwargs
        with explaining_bad_leaves():
            traced, self.leaves = pjit._infer_params(jitted._fun, jitted._jit_info, args, kwargs)
        self._traced, params = traced, traced.params
        self.name, self.keeps_unused = params["name"], params["keep_unused"]
        self.in_tree, self.out_tree = traced.in_tree, traced.out_tree
        self._stated_in, self._stated_out = params["in_shardings"], params["out_shardings"]
        self._arg_names = traced.arg_names
        # Effects add arguments and results of their own.
        self.takes_aliases = not _jax.has_side_effects(params["jaxpr"])
        self.program = Program(
            params["jaxpr"], params["donated_invars"], params["compiler_options_kvs"]
        )

    def _params(self, program: Program) -> dict[str, Any]:
        return self._traced.params | {
            "jaxpr": program.jaxpr,
            "donated_invars": program.donated,
            "compiler_options_kvs": program.compiler_options,
        }

    def trace(self, program: Program) -> jax.stages.Traced:
        placements = [pjit.convert_to_metaty(leaf) for leaf in self.leaves]
        fields = [placements, self._params(program), self.in_tree, self.out_tree]
        fields.append(self._traced.consts)
        if "fun_sourceinfo" in inspect.signature(jax.stages.Traced).parameters:
            fields.append(self._jitted._jit_info.fun_sourceinfo)
        traced = _AliasingTraced(*fields)
        traced.aliases = dict(program.aliases)
        return traced

    def run(self, program: Program, leaves: Sequence[Any]) -> tuple[Any, Any]:
        if program.aliases:
            self.trace(program).lower()  # Cached, so the run below finds its aliases set.
        traced = self._traced._replace(params=self._params(program))
        result, outputs, tree, inputs, jaxpr, executable, profiler, hoisted = pjit._run_python_pjit(
            traced, list(leaves), self._jitted._fun, self._args, self._kwargs
        )
        rest = [profiler, hoisted]
        if jax.__version_info__ < (0, 12, 2):
            rest.insert(0, jaxpr.consts)
        fast_path = pjit._get_fastpath_data(executable, tree, inputs, outputs, jaxpr.effects, *rest)
        return result, (fast_path, pjit._need_to_rebuild_with_fdo(profiler))


class _AliasingTraced(jax.stages.Traced):
    """JAX pairs donated inputs with outputs by shape and order. This pairs them as it is told."""

    aliases: dict[int, int]

    def lower(self, **options: Any) -> jax.stages.Lowered:
        lowered = super().lower(**options)
        if self.aliases:
            # `check` doesn't get this far. If these names go, JAX's own pairing is right too.
            with contextlib.suppress(AttributeError, KeyError):
                computation: Any = lowered._lowering
                kept = sorted(computation.compile_args["kept_var_idx"])
                constants = len(computation.const_args)  # They come before the arguments.
                wanted = [self.aliases.get(i - constants) for i in kept]
                _set_aliases(computation.stablehlo(), wanted)
        return lowered


def _set_aliases(module: Any, wanted: Sequence[int | None]) -> None:
    key = "tf.aliasing_output"
    with module.context:
        main: Any = ir.SymbolTable(module.operation)["main"]
        attributes = [{named.name: named.attr for named in each} for each in main.arg_attrs]
        # On several devices JAX leaves the pairing to XLA, and there is nothing to set.
        if [key in each for each in attributes] != [output is not None for output in wanted]:
            return
        for each, output in zip(attributes, wanted):
            if output is not None:
                each[key] = mlir.i32_attr(output)
        main.arg_attrs = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in attributes])
