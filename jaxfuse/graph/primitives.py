"""Families of primitives, by name. One that is in no family is opaque."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Return their operand's values unchanged.
IDENTITIES = _names("copy name pvary stop_gradient")

# Cheap enough that XLA repeats them in each consumer rather than store the result.
ARITHMETIC = _names("""
    abs add add_any and ceil clamp clz complex conj convert_element_type eq floor ge gt imag
    integer_pow is_finite le lt max min mul ne neg nextafter not one_minus_square or
    population_count real reduce_precision round select_n shift_left shift_right_arithmetic
    shift_right_logical sign square sub xor
""")

TRANSCENDENTAL = _names("""
    acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt cos cosh digamma div erf
    erf_inv erfc exp exp2 expm1 lgamma log log1p log2 logistic pow rem rsqrt sin sinh sqrt tan tanh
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

# Declare no effect, but a second run can be counted, or gives other values.
UNREPEATABLE = _names("buffer_callback pure_callback rng_uniform")

# Run their one body once, on their own operands.
CALLS = CUSTOM_DERIVATIVES | _names("closed_call eval_jaxpr jit remat2")

# Hold sub-jaxprs that are ordinary programs, which a pass may rewrite.
HIGHER_ORDER = CALLS | _names("cond scan shard_map while")

# Can be traced again on operands of other sizes.
TRANSPARENT = CUSTOM_DERIVATIVES | _names("cond remat2 scan")
