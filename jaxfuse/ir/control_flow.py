"""One view of every equation that runs a jaxpr: calls, loops, branches and `shard_map`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun

from jaxfuse import _jax
from jaxfuse.ir.primitives import rule_for
from jaxfuse.ir.rules import Form

T = TypeVar("T")

LOOPS = Form.SCAN, Form.WHILE


def form_of(eqn: JaxprEqn) -> Form | None:
    return rule_for(eqn).form


def bodies(eqn: JaxprEqn) -> list[ClosedJaxpr]:
    """Every sub-jaxpr that is an ordinary program, in the order of the parameters."""
    if form_of(eqn) is None:
        return []
    groups = [value if type(value) is tuple else (value,) for value in eqn.params.values()]
    return [_jax.close(x) for group in groups for x in group if isinstance(x, Jaxpr | ClosedJaxpr)]


@dataclasses.dataclass(frozen=True)
class Control:
    """How an equation hands its operands to a body, and gets its results from it.

    The operands are `[*steering, *consts, *carry, *stacks]`, and a body takes all but the first
    group. The results are `[*carry, *stacks]`. Outside a loop, every input counts as a constant.

    Attributes:
        branches: The bodies of which one yields the results. Only a `cond` has several.
        steering: How many operands choose a branch, or are the constants of `test`.
        trips: How often the body runs, if that is known.
        test: The predicate of a `while`, on the steering operands and the carry.
    """

    eqn: JaxprEqn
    form: Form
    branches: Sequence[ClosedJaxpr]
    consts: int
    steering: int = 0
    carried: int = 0
    trips: int | None = 1
    test: ClosedJaxpr | None = None

    @property
    def body(self) -> ClosedJaxpr:
        return self.branches[0]

    @property
    def is_loop(self) -> bool:
        return self.form in LOOPS

    @property
    def is_unrolled(self) -> bool:
        """Whether the compiled program has the body in line, and neither a loop nor a branch."""
        if self.form is Form.SCAN:
            length = self.eqn.params["length"]
            return length <= (self.eqn.params["unroll"] or length)
        return self.form not in (Form.WHILE, Form.COND)

    @property
    def carry(self) -> slice:
        """Where the carry lies among a body's inputs."""
        return slice(self.consts, self.consts + self.carried)

    @property
    def threaded(self) -> dict[int, int]:
        """For each carried input of the body, the output that takes its place on the next trip."""
        return {self.consts + at: at for at in range(self.carried)}

    def inputs(self, operands: Sequence[T]) -> list[T]:
        """Of something for each operand, what belongs to a body's inputs."""
        return list(operands[self.steering :])

    def split_inputs(self, inputs: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """The constants, the carry and the stacks, or one trip's slices of them."""
        return [*inputs[: self.consts]], [*inputs[self.carry]], [*inputs[self.carry.stop :]]

    def split_results(self, results: Sequence[T]) -> tuple[list[T], list[T]]:
        return list(results[: self.carried]), list(results[self.carried :])

    def is_stacked_input(self, position: int) -> bool:
        """Whether the operand has a leading axis that this input of the body lacks."""
        return position >= self.carry.stop

    def is_stacked_result(self, position: int) -> bool:
        return self.form is Form.SCAN and position >= self.carried

    def follow(
        self,
        operands: Sequence[T],
        through: Callable[[ClosedJaxpr, list[T]], list[T]],
        join: Callable[[T, T], T],
        steered: bool = True,
    ) -> list[T]:
        """Takes facts about the operands to facts about the results, over all branches and trips.

        Args:
            operands: A fact for each operand.
            through: Does the same for one body.
            join: The fact that covers two. It must reach a fixed point.
            steered: Whether what chooses the branch, or ends the loop, bears on the results.
        """
        steering, inputs = list(operands[: self.steering]), self.inputs(operands)
        while True:
            results = through(self.body, inputs)
            for branch in self.branches[1:]:
                results = list(map(join, results, through(branch, inputs)))
            if steered and (self.test or steering):
                [choice] = (
                    through(self.test, steering + inputs[self.carry]) if self.test else steering
                )
                results = [join(result, choice) for result in results]
            carry = list(map(join, inputs[self.carry], results))
            if carry == inputs[self.carry]:
                return carry + results[self.carried :]
            inputs[self.carry] = carry

    @property
    def most_trips(self) -> int | None:
        """Also for a `while` whose test is `count < min(..., number)`. It is for estimates only."""
        eqns = self.test.eqns if self.test else ()
        if [eqn.primitive.name for eqn in eqns if eqn.primitive.name != "pvary"] != ["min", "lt"]:
            return self.trips
        bounds = (x.val for eqn in eqns for x in eqn.invars if isinstance(x, Literal))
        return next(
            (int(each) for each in bounds if np.issubdtype(np.result_type(each), np.integer)), None
        )

    @property
    def is_ragged(self) -> bool:
        """Whether this is a `while` under `vmap` whose rows may end after different trips."""
        return bool(self.test and self.test.out_avals[0].shape)

    def loop_again(
        self,
        step: Callable[[Any, Any], tuple[Any, Any]],
        init: Any,
        stacks: Any,
        goes_on: Callable[[Any], Any] | None = None,
    ) -> tuple[Any, Any]:
        """Traces a loop with this one's settings. Only a `while` needs `goes_on`, and has no stacks."""
        if self.form is Form.SCAN:
            options = {name: self.eqn.params[name] for name in ("length", "reverse", "unroll")}
            return lax.scan(step, init, stacks, **options)
        assert goes_on is not None
        return lax.while_loop(goes_on, lambda state: step(state, [])[0], init), []

    def goes_on(self, steering: Sequence[Any], carry: Sequence[Any]) -> Any:
        assert self.test is not None
        return jaxpr_as_fun(self.test)(*steering, *carry)[0]


def control(eqn: JaxprEqn) -> Control:
    """The view of an equation that has a `form_of`."""
    form, params = form_of(eqn), eqn.params
    assert form is not None, f"{eqn.primitive.name} runs no jaxpr"
    if form is Form.WHILE:
        body, test = params["body_jaxpr"], params["cond_jaxpr"]
        counts = params["body_nconsts"], params["cond_nconsts"], len(eqn.outvars)
        return Control(eqn, form, [body], *counts, trips=None, test=test)
    if form is Form.SCAN:
        consts, carried = _jax.scan_counts(eqn)
        return Control(eqn, form, bodies(eqn), consts, carried=carried, trips=params["length"])
    steering = int(form is Form.COND)
    return Control(eqn, form, bodies(eqn), len(eqn.invars) - steering, steering)
