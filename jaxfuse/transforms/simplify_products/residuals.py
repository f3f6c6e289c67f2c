"""Under `scan`, `grad` stacks a product for the backward loop, and so no order could do without it."""

import functools

from jax.extend.core import ClosedJaxpr

from jaxfuse import _jax
from jaxfuse.analysis.inflation import LIGHT
from jaxfuse.cost import Target
from jaxfuse.ir import Scope, reachable, rule_for, size
from jaxfuse.transforms.scan_residuals import ScanResiduals, rewrite_scan_residuals
from jaxfuse.transforms.stacked_residuals import plan_stacked, recompute_stacked

# Any byte is worth making again.
_FLOPS_PER_BYTE = 1e6
# A product is so many times as large as its operands.
_INFLATION = 2


def with_products_beside_readers(jaxpr: ClosedJaxpr, target: Target) -> ClosedJaxpr:
    redone = rewrite_scan_residuals(jaxpr, functools.partial(_redone, target))
    return jaxpr if redone is jaxpr else _jax.without_dead_code(redone)


def _redone(target: Target, scans: ScanResiduals, scope: Scope) -> ClosedJaxpr | None:
    """The backward loop makes again what is inflated, and only multiplied, in both loops."""
    body, members = scans.loops[0].body, set[int]()
    name = lambda at: body.eqns[at].primitive.name
    is_light = lambda at: rule_for(body.eqns[at]).family in LIGHT and name(at) != "gather"

    def inflates(at: int) -> bool:
        eqn = body.eqns[at]
        is_large = _INFLATION * sum(map(size, eqn.invars)) <= size(eqn.outvars[0])
        return name(at) in ("dot_general", "gather") and is_large

    def linear_sources(at: int) -> list[int]:
        rule = rule_for(body.eqns[at])
        is_linear = rule.linear or rule.bilinear or rule.divides
        return body.predecessors[at] if is_light(at) and is_linear else []

    for var in scans.residuals.values():
        readers = body.consumers(var)
        if readers and all(name(at) == "dot_general" for at in readers):
            own = reachable(body.producers([var]), linear_sources)
            if roots := {at for at in own if body.eqns[at].outvars and inflates(at)}:
                members |= own & body.descendants(roots)
    plan = plan_stacked(scans, target, _FLOPS_PER_BYTE, members) if members else None
    return plan and recompute_stacked(scans.graph, plan)
