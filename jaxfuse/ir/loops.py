"""A loop with its variables by kind, for the passes that take one apart."""

import functools
from collections.abc import Callable
from typing import Any

from jax.extend.core import JaxprEqn

from jaxfuse import _jax
from jaxfuse.ir.control_flow import control, form_of
from jaxfuse.ir.dependencies import Graph
from jaxfuse.ir.rules import Form


class Loop:
    """A `scan` or a `while`. The names are those of `lax.scan`, and a `while` has no `xs` or `ys`."""

    def __init__(self, eqn: JaxprEqn) -> None:
        self.eqn, self.view = eqn, control(eqn)
        self.split_inputs, self.split_results = self.view.split_inputs, self.view.split_results
        self.consts, self.init, self.xs = self.split_inputs(self.view.inputs(eqn.invars))
        self.final, self.ys = self.split_results(eqn.outvars)
        # The first two groups as the body knows them.
        self.invariants, self.carry, _ = self.split_inputs(self.view.body.jaxpr.invars)

    @functools.cached_property
    def body(self) -> Graph:
        return Graph(self.view.body)

    @functools.cached_property
    def test(self) -> Graph | None:
        return Graph(self.view.test) if self.view.test else None

    @property
    def length(self) -> int:
        assert self.view.trips is not None, "a while loop has no length"
        return self.view.trips

    def is_tested(self, position: int) -> bool:
        """Whether the predicate of a `while` reads this part of the carry."""
        test = self.test
        return bool(test and test.consumers(test.invars[self.view.steering + position]))

    def run(self, step: Callable[[Any, Any], Any], init: Any, xs: Any, goes_on: Any = None) -> Any:
        """Another loop with this one's settings, names and source line."""
        with _jax.context_of(self.eqn):
            return self.view.loop_again(step, init, xs, goes_on)


def backward_loops(graph: Graph) -> list[int]:
    return [
        index
        for index, eqn in enumerate(graph.eqns)
        if form_of(eqn) is Form.SCAN and Loop(eqn).length > 1 and _jax.is_backward(eqn)
    ]
