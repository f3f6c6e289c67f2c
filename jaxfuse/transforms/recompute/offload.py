"""Residuals wait in pinned host memory, and come back a layer at a time.

y, xs = scan: ...; yield x                y, xs:host = scan: ...; yield (device_put x host)
dw = scan over xs, reversed         ->    dw = scan over xs, reversed: x = device_put x device
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Var, jaxpr_as_fun

from jaxfuse import _jax
from jaxfuse.arguments import format_bytes
from jaxfuse.context import Context, shardings_in
from jaxfuse.cost import Estimate
from jaxfuse.ir import Graph, Scope, inline_calls, is_array, nbytes
from jaxfuse.transforms.actions import Finder, Forced, power_of_two
from jaxfuse.transforms.recompute.unrolled import LEAST_SHARE, cotangent_at
from jaxfuse.transforms.scan_residuals import ScanResiduals, rewrite_scan_residuals
from jaxfuse.transforms.splicing import Edit, barrier

# Transfers of arguments and results are staged in pinned memory too.
_SHARE_OF_THE_POOL = 0.95


@dataclasses.dataclass(frozen=True)
class Offload(Forced):
    """Moves residuals that take at least `least_bytes` of a device, with those of their size.

    It stops where the pool of pinned memory ends.
    """

    least_bytes: float = 0

    resort = 4

    def stronger(self, jaxpr: ClosedJaxpr, estimate: Estimate, aim: float) -> Iterable[Finder]:
        return [Offload(min(self.least_bytes or math.inf, power_of_two(LEAST_SHARE * aim)))]

    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        if context.nested:
            context.declined("a gradient may be taken outside, and JAX would leave it on the host")
            return jaxpr
        shardings = shardings_in(context, flat := inline_calls(jaxpr))
        local = lambda var: nbytes(var) // shardings.shards(var)

        room = _SHARE_OF_THE_POOL * _jax.gpu_allocator().pinned_bytes

        def affordable(var: Var, graph: Graph) -> bool:
            nonlocal room
            if local(var) > room:
                reason = "a residual stays on the device: the pool of pinned memory is too small"
                hint = "raise XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB, if the host has the memory"
                context.declined(reason, graph.eqns[graph.producer[var]], hint)
                return False
            room -= local(var)
            return True

        def report(moved: list[Var], graph: Graph) -> None:
            message = f"{format_bytes(sum(map(local, moved)))} of residuals wait in host memory"
            context.applied(message, graph.eqns[graph.producer[max(moved, key=nbytes)]])

        def stacked(stacks: ScanResiduals, scope: Scope) -> ClosedJaxpr | None:
            large = [y for y in stacks.residuals if _can_move(y) and local(y) >= self.least_bytes]
            if not (moved := [y for y in large if affordable(y, stacks.graph)]):
                return None
            report(moved, stacks.graph)
            return _through_the_host(stacks, set(moved))

        graph = Graph(rewrite_scan_residuals(flat, stacked))
        edit = Edit(graph)
        if moved := _move_unrolled(edit, local, self.least_bytes, affordable):
            report(moved, graph)
        return jaxpr if (result := edit.finish()) is flat else result


def _can_move(var: Var) -> bool:
    return is_array(var) and _jax.is_plain_value(var.aval) and var.aval.ndim > 1


def _to_host(value: Any) -> Any:
    return jax.device_put(value, jax.memory.Space.Host)


def _to_device(value: Any) -> Any:
    return jax.device_put(value, jax.memory.Space.Device)


def _through_the_host(stacks: ScanResiduals, moved: set[Var]) -> ClosedJaxpr:
    (writer, reader), edit = stacks.loops, Edit(stacks.graph)

    def write(*operands: Any) -> list[Any]:
        consts, init, xs = writer.split_inputs(operands)

        def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            carry, ys = writer.split_results(jaxpr_as_fun(writer.view.body)(*consts, *carry, *row))
            return carry, [_to_host(y) if var in moved else y for var, y in zip(writer.ys, ys)]

        final, ys = writer.run(step, init, xs)
        return [*final, *ys]

    def read(*operands: Any) -> list[Any]:
        consts, init, xs = reader.split_inputs(operands)

        def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            fetched = (isinstance(x, Var) and x in moved for x in reader.xs)
            row = [_to_device(x) if is_moved else x for is_moved, x in zip(fetched, row)]
            return reader.split_results(jaxpr_as_fun(reader.view.body)(*consts, *carry, *row))

        final, ys = reader.run(step, init, xs)
        return [*final, *ys]

    results = dict(zip(writer.eqn.outvars, edit.emit(write, writer.eqn.invars, stacks.writer)))
    edit.remove([stacks.writer])
    edit.substitute(results)
    operands = [results.get(x, x) if isinstance(x, Var) else x for x in reader.eqn.invars]
    edit.replace([stacks.reader], read, operands, reader.eqn.outvars)
    return edit.finish()


def _move_unrolled(
    edit: Edit,
    local: Callable[[Var], int],
    least_bytes: float,
    affordable: Callable[[Var, Graph], bool],
) -> list[Var]:
    """Each comes back when the backward pass has got to its first reader, and no sooner."""
    graph = edit.graph
    backward = {index for index, eqn in enumerate(graph.eqns) if _jax.is_backward(eqn)}
    # What is made after this is needed again too soon for the trip to pay.
    last = min(backward, default=0) * 7 // 8
    residuals = [
        var
        for var, index in graph.producer.items()
        if index < last and _can_move(var) and var not in graph.returned
        if not backward.isdisjoint(graph.consumers(var))
        and _jax.is_differentiated(graph.eqns[index])
    ]
    totals: dict[int, int] = {}
    for var in residuals:
        totals[local(var)] = totals.get(local(var), 0) + local(var)
    moved = []
    for var in (each for each in residuals if totals[local(each)] >= least_bytes):
        first = min(backward.intersection(graph.consumers(var)))
        if (trigger := cotangent_at(graph, backward, first)) and affordable(var, graph):
            [away] = edit.emit(lambda x: [_to_host(x)], [var], graph.producer[var] + 0.5)
            fetch = lambda x, trigger: [_to_device(barrier(x, trigger)[0])]
            [back] = edit.emit(fetch, [away, trigger], first - 0.5)
            edit.redirect([i for i in graph.consumers(var) if i >= first], {var: back})
            moved.append(var)
    return moved
