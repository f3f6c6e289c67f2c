"""The table of primitives is complete for the installed JAX."""

import inspect
import itertools
import warnings

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import pytest
from jax import P, lax

from jaxfuse.analysis.purity import contents, kind
from jaxfuse.cost.work import total_flops
from jaxfuse.ir import primitives

FLOATS, INTEGERS = (jax.ShapeDtypeStruct((4, 4), dtype) for dtype in (jnp.float32, jnp.int32))
VECTOR, INDICES = (jax.ShapeDtypeStruct((4,), dtype) for dtype in (jnp.float32, jnp.int32))
KEY = jax.eval_shape(jax.random.key, 0)
# These read files or change settings.
NOT_TRACED = {"load", "save", "savez", "fromfile", "set_printoptions", "printoptions"}


def calls(fun):
    """Guesses at the arguments: for each, the traced ones and the static ones that follow."""
    parameters = inspect.signature(fun).parameters.values()
    names = [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    count = max(len(names), 1)
    if "axis_name" in names:
        extras = [(), ([(0, 1), (1, 0)],), (0,), (0, 0), ([1, 0],)]
        return [([FLOATS] * names.index("axis_name"), ("d", *extra)) for extra in extras]
    if "key" in names:
        return [([KEY, *[each] * (count - 1)], ()) for each in (VECTOR, INDICES)]
    traced = [([each] * count, ()) for each in (FLOATS, INTEGERS, VECTOR, INDICES)]
    return traced + [([FLOATS] * (count - 1), (last,)) for last in (1, (0,)) if count > 1]


def trace(fun, traced, static):
    """With its derivative, if it has one."""

    def call(*args):
        return fun(*args, *static)

    def with_gradient(*args):
        results, pull_back = jax.vjp(call, *args)
        return results, pull_back(results)

    for each in (with_gradient, call):
        if static[:1] == ("d",):
            mesh = jax.sharding.AbstractMesh((2,), ("d",))
            each = jax.shard_map(each, mesh=mesh, in_specs=P("d"), out_specs=P(), check_vma=False)
        try:
            return jax.make_jaxpr(each)(*traced)
        except Exception:  # The guess was wrong.
            continue


def primitives_by_function(module):
    found = {}
    for name in sorted({*dir(module)} - NOT_TRACED):
        with warnings.catch_warnings(action="ignore"):
            fun = getattr(module, name, None)
            if name.startswith("_") or isinstance(fun, type) or not callable(fun):
                continue
            try:
                guesses = calls(fun)
            except (TypeError, ValueError):  # It has no signature.
                guesses = [([FLOATS], ())]
            if jaxpr := next(filter(None, (trace(fun, *guess) for guess in guesses)), None):
                eqns = itertools.chain.from_iterable(map(contents, jaxpr.eqns))
                found[name] = {eqn.primitive.name: kind(eqn) for eqn in eqns}
    return found


@pytest.mark.parametrize(
    "module, least",
    [
        (jax.nn, 25),
        (jnp, 250),
        (jnp.linalg, 20),
        (jnp.fft, 12),
        (jax.scipy.special, 35),
        (jax.random, 30),
        (lax, 110),
        (lax.linalg, 10),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_every_primitive_that_jax_traces_is_classed(module, least):
    found = primitives_by_function(module)
    assert len(found) >= least
    unreadable = primitives.Kind.UNKNOWN, primitives.Kind.FOREIGN
    unclassed = {
        name: function
        for function, kinds in found.items()
        for name in kinds
        if kinds[name] in unreadable
    }
    assert not unclassed


def test_every_primitive_that_lax_exports_is_classed():
    exported = [
        value.name
        for module in (lax, lax.linalg)
        for value in vars(module).values()
        if isinstance(value, jax.extend.core.Primitive)
    ]
    assert len(exported) > 100
    assert not [name for name in exported if name not in primitives.RULES]


def test_every_elementwise_function_can_be_tiled():
    functions = [
        *(getattr(jax.nn, name) for name in ("elu", "log_sigmoid", "mish", "selu", "softplus")),
        *(getattr(jax.scipy.special, n) for n in ("erf", "erfc", "erfinv", "log_ndtr", "ndtri")),
        *(jnp.sinc, jnp.i0, jnp.arctanh, jnp.exp2, lambda x: jax.nn.gelu(x, approximate=False)),
    ]
    for fun in functions:
        jaxpr = jax.make_jaxpr(jax.grad(lambda x, fun=fun: fun(x).sum()))(np.ones(4, "f4"))
        leaves = [e for eqn in jaxpr.eqns for e in contents(eqn)]
        opaque = {
            e.primitive.name for e in leaves if not primitives.rule_for(e).axes
        } - primitives.HIGHER_ORDER
        assert not opaque, fun


# Each stays whole, and a missed limit names it.
WITHOUT_AXES = {
    "its results are chosen among equals": "eig eigh geqp3 schur svd",
    "it is opened first": "custom_linear_solve",
    "it is rare in training": """
        cholesky_update dot_general_ext hessenberg ormqr scaled_matmul scaled_matmul_wrapper
        symmetric_product tridiagonal
    """,
    "it holds a program with rules of its own": """
        composite custom_vmap_call elementwise_kernel linear_call remat_opt xla_metadata_call
    """,
    "a tile would draw other numbers": """
        philox2x32 philox4x32 random_fold_in random_gamma random_poisson random_split raw_bits
        rng_bit_generator threefry4x32
    """,
    "it does no work": """
        axis_index broadcast_to device_put dim_as_value dimension_size empty empty2 from_edtype
        iota_2x32_shape layout_constraint optimization_barrier platform_index preduced random_clone
        random_seed random_unwrap random_wrap reduced_vary_cast reduced_vary_cast_p relayout
        retype_varying stage tie to_edtype vary_unreduced_cast vary_unreduced_cast_p
        xla_metadata_value zeros_like
    """,
}


def test_the_primitives_that_are_never_tiled_are_listed():
    rules = primitives.RULES.items()
    plain = {name for name, rule in rules if rule.kind is primitives.Kind.PURE and not rule.form}
    without = {name for name in plain if not primitives.RULES[name].axes}
    assert without == {name for names in WITHOUT_AXES.values() for name in names.split()}


@pytest.mark.parametrize(
    ("fun", "work"),
    [
        (lambda x: lax.ragged_dot(x[0], x, jnp.ones(3, int)), 2 * 16**3),
        (lambda x: jnp.fft.fft(x), 5 * 3 * 16**2 * 4),
        (lambda x: lax.linalg.triangular_solve(x, x), 3 * 16**3),
        (lambda x: jnp.linalg.solve(x, x), 3 * 3 * 16**3),
        (lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 3, 3), (1, 1, 1), "SAME"), 9 * 3 * 16**2),
    ],
    ids=["ragged_dot", "fft", "triangular_solve", "solve", "pooling"],
)
def test_real_work_is_counted(fun, work):
    assert total_flops(jax.make_jaxpr(fun)(np.ones((3, 16, 16), "f4"))) == pytest.approx(work, 0.1)
