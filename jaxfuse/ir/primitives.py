"""The table of rules, by primitive. One that isn't here is unknown, and so left exactly as it is.

To teach jaxfuse a primitive, add its name to the entry that fits, or add an entry.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax.extend.core import JaxprEqn
from jax.lax import GatherScatterMode

from jaxfuse.ir import axis_rules
from jaxfuse.ir.rules import Exchange, Family, Form, Kind, Price, Rule, Slope

RULES: dict[str, Rule] = {}
_UNKNOWN = Rule(Kind.UNKNOWN)
_FIRST, _ALL = slice(1), slice(None)
_KINKED, _SMOOTH = Slope.KINKED, Slope.SMOOTH
_FILLS = GatherScatterMode.FILL_OR_DROP
_ALWAYS = lambda eqn: True


def _define(names: str, **fields: Any) -> None:
    for name in names.split():
        assert name not in RULES, f"{name} has two entries"
        RULES[name] = Rule(**fields)


# Elementwise. An operand is a scalar, or has the result's rank and on each axis its size or 1.
_elementwise = partial(_define, axes=axis_rules.aligned)
_elementwise(
    "copy name pvary stop_gradient", family=Family.IDENTITY, linear=_FIRST, keeps_values=True
)
_arithmetic = partial(_elementwise, family=Family.ARITHMETIC)
_arithmetic("add add_any complex conj imag neg real sub", linear=_ALL)
_arithmetic("convert_element_type", linear=_FIRST, rounds=True, keeps_values=True)
_arithmetic("reduce_precision", linear=_FIRST, rounds=True)
_arithmetic("select_n", linear=slice(1, None))
_arithmetic("mul", bilinear=True)
_arithmetic("fma fmuladd is_finite one_minus_square polynomial", slope=_SMOOTH)
_arithmetic("clamp max min", slope=_KINKED)
_arithmetic("square", slope=_SMOOTH, keeps_zero=_ALWAYS)
_arithmetic("abs", slope=_KINKED, keeps_zero=_ALWAYS)
_arithmetic("sign", keeps_zero=_ALWAYS)
_arithmetic("integer_pow", keeps_zero=lambda eqn: eqn.params["y"] > 0)
_arithmetic("""
    and ceil clz eq eq_to floor ge gt le le_to lt lt_to mulhi ne nextafter not or
    population_count round shift_left shift_right_arithmetic shift_right_logical xor
""")
_transcendental = partial(_elementwise, family=Family.TRANSCENDENTAL)
_transcendental("div", divides=True)
_transcendental("sqrt", keeps_zero=_ALWAYS)
_elementary = partial(_transcendental, price=Price.ELEMENTARY)
_elementary("atan atanpi cos cosh cospi erf exp exp2 exp2m1 expm1", slope=_SMOOTH)
_elementary("logistic sin sinh sinpi", slope=_SMOOTH)
_elementary("tanh", slope=_SMOOTH, keeps_zero=_ALWAYS)
_elementary("acos acospi asin asinpi log log1p log2 log2p1 rsqrt")
_transcendental("asinh erfc", price=Price.COMPOUND, slope=_SMOOTH)
_transcendental("acosh atanh bessel_i0e bessel_i1e erf_inv pow", price=Price.COMPOUND)
_transcendental("atan2 atan2pi cbrt digamma lgamma rem tan tanpi", price=Price.SPECIAL)
_transcendental(
    "igamma igamma_grad_a igammac polygamma random_gamma_grad regularized_incomplete_beta zeta",
    price=Price.ITERATED,
)

# Moving elements about.
_moving = partial(_define, linear=_FIRST, keeps_values=True)
_moving(
    "reshape", family=Family.RESHAPE, axes=axis_rules.reshape, shape_param=("new_sizes", "result")
)
_moving("squeeze", family=Family.RESHAPE, axes=axis_rules.reshape)
_moving("transpose", family=Family.RESHAPE, axes=axis_rules.transpose)
_placement = partial(_define, family=Family.PLACEMENT, axes=axis_rules.aligned, slope=_SMOOTH)
_placement("sharding_constraint", keeps_values=True)
_placement("reshard")
_broadcast = partial(_define, family=Family.BROADCAST, shape_param=("shape", "result"))
_broadcast("broadcast_in_dim", axes=axis_rules.broadcast, linear=_FIRST, keeps_values=True)
_broadcast("iota", axes=axis_rules.all_but("dimension"), indexed=axis_rules.counted)
_define("broadcast_to empty empty2 iota_2x32_shape zeros_like", family=Family.BROADCAST)
_indexing = partial(_define, family=Family.INDEXING, linear=_FIRST)
_indexing(
    "slice", axes=axis_rules.unchanged, shape_param=("limit_indices", "result"), keeps_values=True
)
_indexing("dynamic_slice", axes=axis_rules.unchanged, shape_param=("slice_sizes", "result"))
_indexing(
    "gather",
    axes=axis_rules.gather,
    indexed=axis_rules.picked,
    shape_param=("slice_sizes", "operand"),
    keeps_zero=lambda eqn: eqn.params["mode"] != _FILLS or eqn.params["fill_value"] == 0,
)
_indexing("rev", axes=axis_rules.all_but("dimensions"), keeps_values=True)
_indexing("split", axes=axis_rules.all_but("axis"), keeps_values=True)
_indexing("tile", axes=axis_rules.unchanged)
_indexing("unstack", axes=axis_rules.reduce)
_indexing("concatenate", axes=axis_rules.all_but("dimension"), linear=_ALL)
_indexing("pad", axes=axis_rules.unpadded, linear=_ALL)
_indexing("stack", axes=axis_rules.stack, linear=_ALL)
_indexing("bitcast_convert_type", axes=axis_rules.bitcast, linear=None)
_update = partial(_define, family=Family.UPDATE)
_update("dynamic_update_slice", axes=axis_rules.unchanged, linear=slice(2))
_scatter = partial(_update, axes=axis_rules.scatter, indexed=axis_rules.placed)
# `x.at[i].apply(f)` has an `update_jaxpr`.
_scatter(
    "scatter", linear=slice(0, 3, 2), keeps_zero=lambda eqn: eqn.params["update_jaxpr"] is None
)
_scatter("scatter-add", linear=slice(0, 3, 2))
_scatter("scatter-max scatter-min", slope=_KINKED)
_scatter("scatter-mul scatter-sub", slope=_SMOOTH)

# Combining elements.
_reduction = partial(_define, family=Family.REDUCTION, axes=axis_rules.reduce)
_reduction("reduce_sum", linear=_FIRST)
_reduction("reduce_prod", slope=_SMOOTH)
_reduction("reduce_max reduce_min", slope=_KINKED)
_reduction("argmax argmin reduce_and reduce_or reduce_xor")
_window = partial(_define, family=Family.WINDOW)
_cumulative = partial(_window, axes=axis_rules.all_but("axis"), price=Price.CUMULATIVE)
_cumulative("cumsum", linear=_FIRST)
_cumulative("cumlogsumexp cumprod", slope=_SMOOTH)
_cumulative("cummax cummin", slope=_KINKED)
_window("reduce_window_sum select_and_scatter_add", axes=axis_rules.outside_window, linear=_FIRST)
_window("reduce_window_max reduce_window_min", axes=axis_rules.outside_window, slope=_KINKED)
_window("reduce_window select_and_gather_add select_and_scatter", axes=axis_rules.outside_window)
_window("reduce", axes=axis_rules.reduce_with)
_define("dot_general", family=Family.CONTRACTION, axes=axis_rules.dot, bilinear=True)
_define(
    "conv_general_dilated", family=Family.CONTRACTION, axes=axis_rules.convolution, bilinear=True
)
_define(
    "ragged_dot_general",
    family=Family.CONTRACTION,
    axes=axis_rules.beside_groups,
    indexed=axis_rules.grouped,
    bilinear=True,
)
_define("scaled_dot", family=Family.CONTRACTION, axes=axis_rules.scaled_dot)
_define(
    "fft",
    family=Family.SORT,
    price=Price.FOURIER,
    axes=lambda eqn: axis_rules.leading(eqn, len(eqn.params["fft_lengths"])),
    linear=_FIRST,
)
_define("sort", family=Family.SORT, price=Price.SORT, axes=axis_rules.all_but("dimension"))
_define("top_k", family=Family.SORT, price=Price.SELECTION, axes=axis_rules.top_k)
_define(
    "approx_top_k",
    family=Family.SORT,
    price=Price.SELECTION,
    axes=lambda eqn: axis_rules.aligned(
        eqn, [eqn.params["reduction_dimension"] % eqn.invars[0].aval.ndim]
    ),
)
_factorization = partial(_define, family=Family.FACTORIZATION)
_factorization("triangular_solve", axes=axis_rules.triangular_solve)
_factorization(
    "cholesky geqrf householder_product lu qr", axes=partial(axis_rules.leading, mixed=2)
)
_factorization("tridiagonal_solve", axes=partial(axis_rules.leading, mixed=1))
# A library may choose its algorithm by the size of the batch, and so give vectors other signs.
_factorization("eig eigh schur svd")
_factorization("""
    cholesky_update custom_linear_solve geqp3 hessenberg ormqr symmetric_product tridiagonal
""")
_define("lu_pivots_to_permutation", axes=partial(axis_rules.leading, mixed=1))

# Random numbers.
_define("random_clone random_seed random_unwrap random_wrap", family=Family.KEY)
_draw = partial(_define, family=Family.DRAW, price=Price.DRAW)
_draw("random_bits", axes=axis_rules.drawn)
_draw("threefry2x32", axes=axis_rules.aligned)
_draw("""
    philox2x32 philox4x32 random_fold_in random_gamma random_poisson random_split raw_bits
    rng_bit_generator threefry4x32
""")

# Holding programs that a pass may rewrite.
_define("closed_call eval_jaxpr jit", form=Form.CALL)
_define("remat2", form=Form.CHECKPOINT)
_define("custom_jvp_call custom_vjp_call", form=Form.CUSTOM_DERIVATIVE)
_define("shard_map", form=Form.SHARD_MAP)
_define("cond", form=Form.COND)
_define("scan", form=Form.SCAN)
_define("while", form=Form.WHILE)

# Pure, and no more is known.
_define("device_put layout_constraint optimization_barrier retype_varying stage", slope=_SMOOTH)
_define("""
    axis_index composite custom_vmap_call dim_as_value dimension_size
    dot_general_ext elementwise_kernel from_edtype linear_call
    platform_index preduced reduced_vary_cast
    reduced_vary_cast_p relayout remat_opt scaled_matmul
    scaled_matmul_wrapper tie to_edtype vary_unreduced_cast vary_unreduced_cast_p
    xla_metadata_call xla_metadata_value
""")
_define(
    """
    dot_product_attention_bwd dot_product_attention_bwd_wrapper
    dot_product_attention_fwd dot_product_attention_fwd_wrapper
    """,
    axes=axis_rules.sequences,
)

ALL_REDUCE = Exchange(lambda n: 2 * (n - 1) / n, equalizes=True, groupwise=True)
ALL_GATHER = Exchange(lambda n: n - 1, equalizes=True, groupwise=True)
SCATTER = Exchange(lambda n: (n - 1) / n, groupwise=True)
_collective = partial(_define, kind=Kind.COLLECTIVE)
_collective("psum psum_invariant", exchange=ALL_REDUCE, linear=_FIRST)
_collective("pmax pmin pxor unreduced_pmax unreduced_pmin unreduced_psum", exchange=ALL_REDUCE)
_collective(
    "all_gather all_gather_invariant all_gather_reduced", exchange=ALL_GATHER, slope=_SMOOTH
)
_collective("all_to_all reduce_scatter unreduced_reduce_scatter", exchange=SCATTER, slope=_SMOOTH)
_collective("pmax_scatter pmin_scatter ragged_all_to_all", exchange=Exchange(SCATTER.sent))
_collective("pbroadcast pbroadcast_dynamic ppermute", exchange=Exchange(lambda n: 1))

_effect = partial(_define, kind=Kind.EFFECT)
_effect("debug_callback debug_print", slope=_SMOOTH)
_effect("""
    accum_grad_in_ref addupdate after_all buffer_callback check create_token dce_sink
    empty_ref free_ref freeze get inspect_sharding io_callback new_ref precv psend
    pure_callback rng_uniform run_state shape_assertion swap
""")
_foreign = partial(_define, kind=Kind.FOREIGN)
_foreign("""
    call_exported call_hi_primitive call_hi_primitive_linearized custom_lin custom_partitioning
    ffi_call mpmd_map
""")
_foreign("pallas_call", axes=axis_rules.gridded)


def rule_for(eqn: JaxprEqn) -> Rule:
    return RULES.get(eqn.primitive.name, _UNKNOWN)


def is_linear(eqn: JaxprEqn) -> bool:
    """Whether the equation is local, and commutes with adding up all of its operands at once."""
    rule = rule_for(eqn)
    if rule.linear is None or rule.rounds or rule.kind is not Kind.PURE:
        return False
    return len(eqn.invars[rule.linear]) == len(eqn.invars)


def _having(holds: Callable[[Rule], Any]) -> frozenset[str]:
    return frozenset(name for name, rule in RULES.items() if holds(rule))


def _of(*families: Family) -> frozenset[str]:
    return _having(lambda rule: rule.family in families)


# The table by name, for those who ask of many equations.
IDENTITIES = _of(Family.IDENTITY)
TRANSCENDENTAL = _of(Family.TRANSCENDENTAL)
ELEMENTWISE = _of(Family.IDENTITY, Family.ARITHMETIC, Family.TRANSCENDENTAL)
RESHAPES = _of(Family.RESHAPE)
PLACEMENTS = _of(Family.PLACEMENT)
REDUCTIONS = _of(Family.REDUCTION)
CONTRACTIONS = _of(Family.CONTRACTION)
DRAWS = _of(Family.DRAW)
EQUALIZERS = _having(lambda rule: rule.exchange and rule.exchange.equalizes)
GROUPWISE = _having(lambda rule: rule.exchange and rule.exchange.groupwise)
HIGHER_ORDER = _having(lambda rule: rule.form)
CUSTOM_DERIVATIVES = _having(lambda rule: rule.form is Form.CUSTOM_DERIVATIVE)
# Their backward rule needn't be linear. With `jax_custom_vjp3`, a custom VJP is a hijax primitive.
CUSTOM_VJPS = frozenset({"call_hi_primitive", "custom_vjp_call"})
# Can be traced again on operands of other sizes.
RESIZABLE = _having(
    lambda rule: rule.form in (Form.CHECKPOINT, Form.CUSTOM_DERIVATIVE, Form.COND, Form.SCAN)
)
