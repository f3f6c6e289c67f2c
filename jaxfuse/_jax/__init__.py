"""Everything that JAX keeps private or moves between releases.

No other package imports `jax._src` or looks at a version.
"""

from jaxfuse._jax.avals import (
    Atom,
    Aval,
    Axes,
    AxisName,
    ShapedArray,
    bound_axes,
    checks_varying_axes,
    defers_reduction,
    generator_of,
    has_tangent,
    is_on_host,
    is_plain_value,
    memory_space,
    off_mesh,
    physical_aval,
    row_type,
    same_type,
    varying_axes,
    with_tangents,
    zero_cotangent,
)
from jaxfuse._jax.binding import (
    bind,
    cond_like,
    context_of,
    inside,
    marked_like,
    optimization_barrier,
    remat_like,
)
from jaxfuse._jax.equations import (
    draws_by_position,
    frames,
    function_called,
    has_side_effects,
    held_jaxprs,
    inlinable_body,
    is_backward,
    is_differentiated,
    is_in_scope,
    is_plain,
    named_axes,
    rules_of,
    scan_counts,
    solver_of,
    with_bodies,
    with_variables,
)
from jaxfuse._jax.extending import (
    batching_rule,
    kernel_context,
    open_to_checkify_and_remat,
    variant_of,
    without_varying_checks,
)
from jaxfuse._jax.grids import independent_axes, with_shorter_grid
from jaxfuse._jax.jaxprs import (
    batch_jaxpr,
    cache_by_jaxpr,
    check_types,
    close,
    closed_like,
    closed_over,
    constants_eqn,
    detached,
    jvp_jaxpr,
    move_rows,
    rebuild,
    trace,
    visible_effects,
    without_dead_code,
    without_hijax,
)
from jaxfuse._jax.releases import CPU_KEEPS_BARRIERS, HAS_MOSAIC_GPU, HAS_TRITON
from jaxfuse._jax.runtime import (
    OWN_AUTOTUNING,
    compilation_cache_folder,
    compile_alone,
    distributed_store,
    gpu_allocator,
    is_nested,
    is_out_of_memory,
    is_shared_donation,
    is_staged,
    key_buffer,
)
