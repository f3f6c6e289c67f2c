"""One view of a `scan` and of a `while`, the two loops that a `fori_loop` can become."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from jaxfuse import compat
from jaxfuse.graph import Graph
from jaxfuse.graph.scans import Scan

LOOPS = ("scan", "while")


class Loop:
    """The body takes constants, the carry and rows, and returns the carry and rows."""

    def __init__(self, eqn: JaxprEqn) -> None:
        self.eqn = eqn
        # The predicate of a `while`.
        self.test: Graph | None = None
        if eqn.primitive.name == "scan":
            self.body = Graph(eqn.params["jaxpr"])
            self._tested, (self._consts, self.carried) = 0, compat.scan_counts(eqn)
        else:
            self.body, self.test = Graph(eqn.params["body_jaxpr"]), Graph(eqn.params["cond_jaxpr"])
            self._tested, self._consts = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
            self.carried = len(eqn.outvars)
        self.consts, self.carry, _ = self._split_inputs(self.body.invars)

    def _split_inputs(self, values: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        fixed = self._consts + self.carried
        return [*values[: self._consts]], [*values[self._consts : fixed]], [*values[fixed:]]

    def split_operands(self, values: Sequence[Any]) -> tuple[list[Any], ...]:
        """The predicate's constants, the body's constants, the start values and the stacks."""
        return [*values[: self._tested]], *self._split_inputs(values[self._tested :])

    def goes_on(self, tested: Sequence[Any], carry: Sequence[Any]) -> Any:
        assert self.test is not None
        return jaxpr_as_fun(self.test.jaxpr)(*tested, *carry)[0]

    def run(
        self, step: Callable[[Any, Any], Any], goes_on: Callable[[Any], Any], init: Any, xs: Any
    ) -> tuple[Any, Any]:
        """A loop of this kind. A `scan` needs no `goes_on`, and a `while` has no `xs`."""
        if self.test is None:
            return Scan(self.eqn).run(step, init, xs)
        with compat.context_of(self.eqn):
            return lax.while_loop(goes_on, lambda state: step(state, [])[0], init), []
