"""The arithmetic of equations, and how long it takes."""

import math
from collections.abc import Sequence
from typing import TypeVar

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfuse import _jax
from jaxfuse.cost.products import product_rate
from jaxfuse.cost.target import Target
from jaxfuse.ir import Family, Form, Price, bodies, control, is_inexact, nbytes, rule_for, size
from jaxfuse.ir.control_flow import Control

Count = TypeVar("Count", int, float)

# Not every result of a `cond` would have been fused away, nor every updated array copied.
_SHARE_FUSED_AWAY, _SHARE_COPIED = 0.25, 0.4
# The fewest for which anyone writes a loop. What gains on each trip gains at any number.
_UNKNOWN_TRIPS = 2
# The scope of a loop of ours that makes no trip unless the step has gone wrong.
SELDOM = "jaxfuse_seldom"


def expected_trips(view: Control) -> float:
    if view.trips is not None:
        return view.trips
    if view.most_trips is not None:
        return (view.most_trips + 1) / 2
    return 0 if _jax.is_in_scope(view.eqn, SELDOM) else _UNKNOWN_TRIPS


def flops(eqn: JaxprEqn) -> int:
    """On whole arrays. A loop counts the most trips, or one, and a `cond` its most expensive branch."""
    rule, name = rule_for(eqn), eqn.primitive.name
    if rule.form:
        return flops_of_control(eqn, [total_flops(body) for body in bodies(eqn)])
    if name == "ragged_dot_general":
        numbers, (left, right, _) = eqn.params["ragged_dot_dimension_numbers"], eqn.invars
        (_, contracted), (_, batch) = numbers.dot_dimension_numbers
        shared = (*contracted, *batch, *numbers.rhs_group_dimensions)
        return (
            2
            * size(left)
            * math.prod(n for at, n in enumerate(right.aval.shape) if at not in shared)
        )
    if name in ("dot_general", "scaled_dot"):
        (contracted, _), _ = eqn.params["dimension_numbers"]
        return 2 * size(eqn.outvars[0]) * math.prod(eqn.invars[0].aval.shape[d] for d in contracted)
    if name == "conv_general_dilated":
        kernel = eqn.invars[1]
        features = kernel.aval.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
        return 2 * size(eqn.outvars[0]) * size(kernel) // max(features, 1)
    if rule.family in (Family.ARITHMETIC, Family.TRANSCENDENTAL):
        return size(eqn.outvars[0])
    if name.startswith("scaled_matmul"):
        return 2 * size(eqn.outvars[0]) * eqn.invars[0].aval.shape[-1]
    if "window_dimensions" in eqn.params:
        windows = min(size(eqn.invars[0]), size(eqn.outvars[0]))
        return windows * math.prod(eqn.params["window_dimensions"])
    if rule.family in (Family.REDUCTION, Family.WINDOW):
        return size(eqn.invars[0])
    if name == "fft":
        return int(5 * max(size(eqn.invars[0]), size(eqn.outvars[0])) * _levels(eqn, rule.price))
    if rule.family is Family.FACTORIZATION:
        return _flops_of_factorization(eqn)
    # A kernel does the work of the equations that it stands for.
    return getattr(eqn.params.get("reference"), "flops", 0) or _flops_of_kernel(eqn)


def _flops_of_factorization(eqn: JaxprEqn) -> int:
    """Roughly: each element meets a whole row."""
    if (name := eqn.primitive.name) == "custom_linear_solve":
        return total_flops(_jax.solver_of(eqn)[0])
    if name == "triangular_solve":
        return size(eqn.invars[1]) * eqn.invars[0].aval.shape[-1]
    largest = max(eqn.invars, key=size)
    return size(largest) * (
        8 if name == "tridiagonal_solve" else min(largest.aval.shape[-2:], default=1)
    )


def groups_of(eqn: JaxprEqn) -> int:
    """XLA runs a `ragged_dot` as a product with a masked copy of the rows for each group."""
    return eqn.invars[2].aval.shape[-1] if eqn.primitive.name == "ragged_dot_general" else 1


def _flops_of_kernel(eqn: JaxprEqn) -> int:
    """As a Pallas kernel states them, or those of cuDNN's attention with no mask."""
    if not (name := eqn.primitive.name).startswith("dot_product_attention"):
        return getattr(eqn.params.get("cost_estimate"), "flops", 0)
    keys = eqn.invars[1].aval.shape[1 + eqn.params["layout"]]
    return (10 if "bwd" in name else 4) * size(eqn.invars[0]) * keys


def flops_of_control(eqn: JaxprEqn, of_bodies: Sequence[Count]) -> Count:
    view = control(eqn)
    if view.form is Form.COND:
        return max(of_bodies)
    return sum(of_bodies[1:], of_bodies[0]) * (1 if view.most_trips is None else view.most_trips)


def total_flops(jaxpr: ClosedJaxpr) -> int:
    return sum(flops(eqn) for eqn in jaxpr.eqns)


def weighted_flops(eqn: JaxprEqn, target: Target) -> float:
    """The `flops`, and for work that isn't plain arithmetic as many as take as long."""
    rule = rule_for(eqn)
    if rule.form:
        each = [sum(weighted_flops(inner, target) for inner in body.eqns) for body in bodies(eqn)]
        if rule.form is not Form.SHARD_MAP:
            return flops_of_control(eqn, each)
        lengths = eqn.params["mesh"].shape  # Its body has one device's shapes.
        return sum(each) * math.prod(lengths[axis] for axis in eqn.params["newly_manual_axes"])
    if rule.price is Price.PLAIN or (
        eqn.primitive.name == "rem" and not is_inexact(eqn.outvars[0])
    ):
        return flops(eqn) * groups_of(eqn)
    elements = max(map(size, (*eqn.invars, *eqn.outvars)))
    return target.flops_for[rule.price] * elements * _levels(eqn, rule.price)


def _levels(eqn: JaxprEqn, price: Price) -> float:
    if price is Price.SORT:
        return math.log2(max(eqn.invars[0].aval.shape[eqn.params["dimension"]], 1))
    return math.log2(max(math.prod(eqn.params["fft_lengths"]), 1)) if price is Price.FOURIER else 1


def seconds_of_work(eqn: JaxprEqn, count: float, target: Target) -> float:
    """How long that much of the equation's `weighted_flops` takes, if memory keeps up."""
    if rule_for(eqn).family in (Family.CONTRACTION, Family.FACTORIZATION):
        return count / product_rate(eqn, target)
    return count / (
        target.product_flops["F16"] if _flops_of_kernel(eqn) else target.elementwise_flops
    )


def unfused_seconds(eqn: JaxprEqn, target: Target) -> float:
    """What is surely saved if the equation doesn't run. That is 0 if XLA fuses it with its neighbours."""
    rule = rule_for(eqn)
    if rule.form:
        view = control(eqn)
        each = max(sum(unfused_seconds(e, target) for e in body.eqns) for body in view.branches)
        if not view.is_loop:
            return each
        each = each or total_flops(view.body) / target.elementwise_flops
        return (each + target.launch_seconds) * (expected_trips(view))
    if rule.family is Family.UPDATE:
        # A select needs both the old array and the new one, so the update can't be in place.
        return _SHARE_COPIED * nbytes(eqn.outvars[0]) / target.bandwidth
    expensive = rule.family in (Family.CONTRACTION, Family.FACTORIZATION, Family.SORT)
    return seconds_of_work(eqn, weighted_flops(eqn, target), target) if expensive else 0


def seconds_of_branch(result_bytes: int, target: Target) -> float:
    """What a `cond` costs. It writes out results of which XLA might have fused some away."""
    return target.branch_seconds + _SHARE_FUSED_AWAY * result_bytes / target.bandwidth


def reads_transposed(eqn: JaxprEqn) -> bool:
    """Whether this is a matrix product that doesn't sum over its left factor's last dimension."""
    if eqn.primitive.name != "dot_general":
        return False
    (contracted, _), _ = eqn.params["dimension_numbers"]
    return bool(contracted) and eqn.invars[0].aval.ndim - 1 not in contracted
