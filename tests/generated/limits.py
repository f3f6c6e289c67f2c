"""The programs that plain JAX is known to reject. They are drawn again."""

from generated.operations import COLLECTIVES, RANDOM
from generated.transformations import Grad, Scan, Shard, Vmap
from generated.updates import Accumulate, Train
from generated.wrappers import BLOCKS, BRANCHING, LOOPS, flattened

_DERIVATIVES = Grad, Train, Accumulate


def is_beyond_jax(program):
    return any(rule(program) for rule in _RULES)


def _derivatives_outside(program, is_inner):
    inner = [i for i, each in enumerate(program.stack) if is_inner(each)]
    return sum(isinstance(e, _DERIVATIVES) for e in program.stack[inner[0] :]) if inner else 0


def _reuses_its_key(program):
    if not program.checks_keys:
        return False
    draws = sum(layer.name in RANDOM for layer in flattened(program.layers))
    repeats = program.has({*LOOPS, *BRANCHING, "remat"}) or program.each((Scan, Accumulate))
    # A `cond` on a batched predicate runs both branches.
    batches_a_cond = program.has(BLOCKS) and program.each(Vmap)
    return draws > 1 or repeats or batches_a_cond or len(program.each(_DERIVATIVES)) > 1


def _backward_rule_outlives_its_axis(program):
    named = lambda each: isinstance(each, Vmap) and each.axis_name
    return program.has({"pmean_in_vjp"}) and _derivatives_outside(program, named)


def _has_residuals_of_nested_shards(program):
    nested = len(program.each(Shard)) > 1
    return nested and _derivatives_outside(program, lambda each: isinstance(each, Shard))


def _transposes_a_half_checked_collective(program):
    half_checked = [shard.check_vma for shard in program.each(Shard)] == [False, True]
    return half_checked and program.has(COLLECTIVES) and program.each(_DERIVATIVES)


def _batches_a_cond_over_the_mesh(program):
    """Under `spmd_axis_name`, a `cond` mistypes what isn't batched."""
    spread = [vmap for vmap in program.each(Vmap) if vmap.spmd_axis_name]
    if not spread or not program.has(BLOCKS) or program.may_diverge:
        return False
    return program.has({"reordered"}) or ("flags" not in spread[0].over and program.each(Grad))


_RULES = (
    _batches_a_cond_over_the_mesh,
    _reuses_its_key,
    _backward_rule_outlives_its_axis,
    _has_residuals_of_nested_shards,
    _transposes_a_half_checked_collective,
)
