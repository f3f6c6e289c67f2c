"""The table of primitives, by name. One that is in no family is unknown, and so opaque."""

import enum


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Return their operand's values unchanged.
IDENTITIES = _names("copy name pvary stop_gradient")

# Cheap enough that XLA repeats them in each consumer rather than store the result.
ARITHMETIC = _names("""
    abs add add_any and ceil clamp clz complex conj convert_element_type eq eq_to floor fma fmuladd
    ge gt imag integer_pow is_finite le le_to lt lt_to max min mul mulhi ne neg nextafter not
    one_minus_square or polynomial population_count real reduce_precision round select_n shift_left
    shift_right_arithmetic shift_right_logical sign square sub xor
""")

TRANSCENDENTAL = _names("""
    acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt
    cos cosh cospi digamma div erf erf_inv erfc exp exp2 exp2m1 expm1 igamma igamma_grad_a igammac
    lgamma log log1p log2 log2p1 logistic polygamma pow random_gamma_grad
    regularized_incomplete_beta rem rsqrt sin sinh sinpi sqrt tan tanh tanpi zeta
""")

# An operand is a scalar, or has the result's rank and on each axis the result's size or 1.
ELEMENTWISE = IDENTITIES | ARITHMETIC | TRANSCENDENTAL

# Show the same elements in another shape or order.
RESHAPES = _names("reshape squeeze transpose")

# Move a value between devices, and leave it as it is.
PLACEMENTS = _names("reshard sharding_constraint")

REDUCTIONS = _names("""
    argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor
""")

CONTRACTIONS = _names("conv_general_dilated dot_general")

CUSTOM_DERIVATIVES = _names("custom_jvp_call custom_vjp_call")

# Their backward rule needn't be linear. With `jax_custom_vjp3`, a custom VJP is a hijax primitive.
CUSTOM_VJPS = _names("call_hi_primitive custom_vjp_call")

FACTORIZATIONS = _names("""
    cholesky cholesky_update eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur
    svd symmetric_product triangular_solve tridiagonal tridiagonal_solve
""")

# Make random bits or keys from a key.
DRAWS = _names("""
    philox2x32 philox4x32 random_bits random_fold_in random_gamma random_poisson random_split
    raw_bits rng_bit_generator threefry2x32 threefry4x32
""")

# Make, copy or open a key, and draw nothing.
KEYS = _names("random_clone random_seed random_unwrap random_wrap")

# Unless they are given groups, these leave all devices along their axes with one value.
EQUALIZERS = _names("""
    all_gather all_gather_invariant all_gather_reduced pmax pmin psum psum_invariant pxor
    unreduced_pmax unreduced_pmin unreduced_psum
""")

# Wait only for the devices along their own axes. Any other collective may wait for the whole mesh.
GROUPWISE = EQUALIZERS | _names("all_to_all reduce_scatter unreduced_reduce_scatter")

# Run their one body once, on their own operands.
CALLS = CUSTOM_DERIVATIVES | _names("closed_call eval_jaxpr jit remat2")

# Hold sub-jaxprs that are ordinary programs, which a pass may rewrite.
HIGHER_ORDER = CALLS | _names("cond scan shard_map while")

# Can be traced again on operands of other sizes.
TRANSPARENT = CUSTOM_DERIVATIVES | _names("cond remat2 scan")


class Kind(enum.Enum):
    """What a primitive does, besides what the jaxprs that it holds do."""

    # Its results depend on nothing but its operands and the device's place in the mesh.
    PURE = enum.auto()
    # Pure, but it exchanges values with other devices, or with other rows of a `vmap`.
    COLLECTIVE = enum.auto()
    # A run can be observed, or a second one gives other values. JAX may declare no effect for it.
    EFFECT = enum.auto()
    # It runs code that can't be read from here.
    FOREIGN = enum.auto()
    UNKNOWN = enum.auto()


_OTHER_PURE = _names("""
    approx_top_k axis_index bitcast_convert_type broadcast_in_dim broadcast_to composite concatenate
    cumlogsumexp cummax cummin cumprod cumsum custom_linear_solve custom_vmap_call
    device_put dim_as_value dimension_size dot_general_ext dynamic_slice dynamic_update_slice
    elementwise_kernel empty empty2 fft from_edtype gather iota iota_2x32_shape layout_constraint
    linear_call lu_pivots_to_permutation optimization_barrier pad platform_index preduced
    ragged_dot_general reduce reduce_window reduce_window_max reduce_window_min reduce_window_sum
    reduced_vary_cast reduced_vary_cast_p relayout remat_opt retype_varying rev scaled_dot
    scaled_matmul scaled_matmul_wrapper scatter scatter-add scatter-max scatter-min scatter-mul
    scatter-sub select_and_gather_add select_and_scatter select_and_scatter_add slice sort split
    stack stage tie tile to_edtype top_k unstack vary_unreduced_cast vary_unreduced_cast_p
    xla_metadata_call xla_metadata_value zeros_like
    dot_product_attention_bwd dot_product_attention_bwd_wrapper
    dot_product_attention_fwd dot_product_attention_fwd_wrapper
""")

_KINDS = {
    Kind.PURE: frozenset.union(
        *(ELEMENTWISE, RESHAPES, PLACEMENTS, REDUCTIONS, CONTRACTIONS, FACTORIZATIONS),
        *(DRAWS, KEYS, HIGHER_ORDER, _OTHER_PURE),
    ),
    Kind.COLLECTIVE: GROUPWISE
    | _names("""
        pbroadcast pbroadcast_dynamic pmax_scatter pmin_scatter ppermute ragged_all_to_all
    """),
    Kind.EFFECT: _names("""
        accum_grad_in_ref addupdate after_all buffer_callback check create_token dce_sink
        debug_callback debug_print empty_ref free_ref freeze get inspect_sharding io_callback new_ref
        precv psend pure_callback rng_uniform run_state shape_assertion swap
    """),
    Kind.FOREIGN: _names("""
        call_exported call_hi_primitive call_hi_primitive_linearized custom_lin custom_partitioning
        ffi_call pallas_call
    """),
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names}


def kind_of(name: str) -> Kind:
    return _KIND_OF.get(name, Kind.UNKNOWN)
