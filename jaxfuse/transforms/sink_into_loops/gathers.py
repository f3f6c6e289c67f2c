"""A gather whose result a `scan` reads a slice at a time is done in the loop.

shuffled = gather data order                 scan over (reshape order):
scan over (reshape shuffled): ...      ->        ... (gather data ids)
"""

from typing import Any

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Var, jaxpr_as_fun

from jaxfuse import _jax
from jaxfuse._jax.casts import cast_like
from jaxfuse.analysis.axes import AxisWalk
from jaxfuse.analysis.tile_loops import TileLoop
from jaxfuse.arguments import format_bytes
from jaxfuse.context import Context
from jaxfuse.ir import Graph, is_array, is_inexact, nbytes, primitives, size, variables
from jaxfuse.ir.axis_rules import AxisRule
from jaxfuse.ir.loops import Loop
from jaxfuse.transforms.splicing import Edit
from jaxfuse.transforms.tiles import Tile

_VIEWS = frozenset({*primitives.RESHAPES, "convert_element_type", "copy"})
# A gather is worth moving if its result is so many times as large as its indices.
_WIDE = 4


def with_gathers_inside(graph: Graph, loops: dict[int, Loop], context: Context) -> ClosedJaxpr:
    edit = Edit(graph)
    for index, loop in loops.items():
        found = {x: _making(graph, x, loops, context.nested) for x in variables(loop.xs)}
        if moved := {stack: making for stack, making in found.items() if making}:
            _rebuild(edit, index, moved)
            gathered = format_bytes(sum(map(nbytes, moved)))
            context.applied(f"{gathered} of rows are gathered a slice at a time", loop.eqn)
    return edit.finish()


def _making(graph: Graph, stack: Var, loops: dict[int, Loop], nested: bool) -> TileLoop | None:
    """The gather and the views that make the stack, with a tile for each of its slices."""
    whole = lambda at: at not in loops or stack in variables([*loops[at].consts, *loops[at].init])
    if stack in graph.returned or any(map(whole, graph.consumers(stack))):
        return None
    walk, rules = AxisWalk(stack.aval.shape[0]), dict[int, AxisRule]()
    var, axis = stack, 0
    while (eqn := graph.maker(var)) and _jax.is_plain(eqn):
        name, atoms = eqn.primitive.name, (*eqn.invars, *eqn.outvars)
        if not all(is_array(x) and not any(x.aval.sharding.spec.partitions) for x in atoms):
            return None
        if (name != "gather" and name not in _VIEWS) or not (
            rule := walk.rule_at(eqn, len(eqn.invars), axis)
        ):
            return None
        rules[graph.producer[var]], source, part = rule, eqn.invars[0], rule.operands[0]
        if name == "gather":
            # An outer gradient would add a whole table to the table's on each trip.
            pays = _WIDE * nbytes(eqn.invars[1]) <= nbytes(var) and not (nested and is_inexact(var))
            is_by_row = part is None and isinstance(eqn.invars[1], Var) and size(eqn.invars[1])
            return (
                TileLoop.of(graph, walk.count, rules, outputs=[stack])
                if pays and is_by_row
                else None
            )
        if not isinstance(source, Var) or not isinstance(part, int):
            return None
        if source in graph.returned or len(graph.consumers(source)) > 1:
            return None
        var, axis = source, part
    return None


def _rebuild(edit: Edit, index: int, moved: dict[Var, TileLoop]) -> None:
    loop = Loop(edit.graph.eqns[index])
    inputs = list(dict.fromkeys(each for making in moved.values() for each in making.inputs))
    kept = [x for x in variables(loop.xs) if x not in moved]

    def by_trip(value: Any, axis: int) -> Any:
        shape = value.shape
        return jnp.moveaxis(
            value.reshape(*shape[:axis], loop.length, -1, *shape[axis + 1 :]), axis, 0
        )

    def looped(*args: Any) -> list[Any]:
        consts, init, rest = loop.split_inputs(args)
        given = dict(zip(inputs, rest))
        indices = [by_trip(x, axis) for (_, axis), x in given.items() if axis is not None]

        def step(
            carry: list[Any], rows: tuple[list[Any], list[Any]]
        ) -> tuple[list[Any], list[Any]]:
            parts = given | dict(zip((each for each in inputs if each[1] is not None), rows[0]))
            sliced = dict(zip(kept, rows[1]))
            for stack, making in moved.items():
                [tile] = Tile(loop.length, 1, 0).run(
                    making, [parts[each] for each in making.inputs]
                )
                sliced[stack] = tile[0]
            own = zip(loop.xs, loop.split_inputs(loop.body.invars)[2])
            row = (cast_like(sliced[x], var.aval) if x in moved else sliced[x] for x, var in own)
            return loop.split_results(jaxpr_as_fun(loop.view.body)(*consts, *carry, *row))

        final, ys = loop.run(step, init, (indices, rest[len(inputs) :]))
        return [*final, *ys]

    operands = [*loop.consts, *loop.init, *(var for var, _ in inputs), *kept]
    edit.replace([index], looped, operands, loop.eqn.outvars)
