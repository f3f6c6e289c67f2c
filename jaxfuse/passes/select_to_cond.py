"""`SelectToCond`: work that a scalar predicate throws away moves into a `cond`.

h = dot_general x w                 y = cond flag
t = tanh h                    ->          { x w -> x }
y = select_n flag x t                     { x w -> tanh (dot_general x w) }
"""

import dataclasses
import functools
from collections.abc import Iterator

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfuse.analysis.uniformity import Uniformity
from jaxfuse.context import Context
from jaxfuse.ir import Form, Graph, Scope, descend, form_of
from jaxfuse.ir.inlining import map_bodies
from jaxfuse.transforms.offering import SCHEDULES, Option, Rewrite, Terms, WithPolicy
from jaxfuse.transforms.select_to_cond.legality import FORCE, describe
from jaxfuse.transforms.select_to_cond.planning import Move, plan
from jaxfuse.transforms.select_to_cond.rewriting import resolve_constant_conds, rewrite

# Each level costs another walk over the equations.
_MAX_NESTED_PREDICATES = 4


@dataclasses.dataclass(frozen=True)
class SelectToCond(WithPolicy):
    """Skips the work whose only use is to be discarded by a scalar predicate.

    That is the unpicked side of `jnp.where(flag, ...)`, a product with a false bool, and the
    backward work that either feeds with zeros.

    Args:
        policy: `"profitable"` leaves work that is cheap or only elementwise, or whose `cond`
            would raise peak memory by more than 15%. `"always"` moves whatever may move.
    """

    def options(self, jaxpr: ClosedJaxpr, context: Context, terms: Terms) -> Iterator[Option]:
        mover = _Mover(terms, self.is_forced)
        trial = dataclasses.replace(context, findings=[])
        moved = mover.rewrite(jaxpr, trial)

        def move_all(_: ClosedJaxpr, context: Context) -> ClosedJaxpr:
            context.findings += trial.findings
            return moved

        # A branch gets all its operands at once, so a breadth-first scheduler starts on all of them.
        def move_all_and_take_turns(jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
            context.compiler_options.update(terms.target.compiler.frugal_options)
            context.applied(f"{SCHEDULES}, so that the work in a cond takes turns")
            return move_all(jaxpr, context)

        def one_by_one() -> list[tuple[Rewrite, JaxprEqn]]:
            return [(_Mover(terms, False, gate).rewrite, gate) for gate in mover.gates]

        yield Option(move_all, "a cond", FORCE, "skipping", one_by_one)
        if moved is not jaxpr and terms.target.compiler.frugal_options and not context.nested:
            yield Option(move_all_and_take_turns, "a cond", FORCE, "skipping")


@dataclasses.dataclass
class _Mover:
    """Moves the work of every predicate, or of `only` the one with this gate."""

    terms: Terms
    forced: bool
    only: JaxprEqn | None = None
    gates: list[JaxprEqn] = dataclasses.field(default_factory=list)

    def rewrite(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        resolved = descend(jaxpr, resolve_constant_conds)
        rewritten = descend(resolved, functools.partial(self._visit, Uniformity(resolved), context))
        return jaxpr if rewritten is resolved else rewritten

    def _visit(
        self, uniformity: Uniformity, context: Context, jaxpr: ClosedJaxpr, _: Scope, depth: int = 1
    ) -> ClosedJaxpr:
        graph = Graph(jaxpr)
        planned = plan(graph, uniformity, self.terms, context.nested, self.forced)
        for obstacle, index in planned.declined:
            reason, hint = describe(obstacle, graph.eqns[index])
            context.declined(reason, graph.eqns[index], hint)
        moves = [move for move in planned.moves if depth > 1 or self._takes(graph.eqns[move.gate])]
        if not moves:
            return jaxpr
        for move in moves:
            context.applied(_describe(move), graph.eqns[move.gate])
            self.gates += [graph.eqns[move.gate]] * (depth == 1)
        rewritten = rewrite(graph, moves, context.nested, self.terms.target)
        if depth >= _MAX_NESTED_PREDICATES:
            return rewritten
        old_conds = {id(eqn.params.get("branches")) for eqn in jaxpr.eqns}

        def visit_new_branch(body: ClosedJaxpr, eqn: JaxprEqn) -> ClosedJaxpr:
            new = form_of(eqn) is Form.COND and id(eqn.params["branches"]) not in old_conds
            return self._visit(uniformity, context, body, _, depth + 1) if new else body

        uniformity.read(rewritten)
        return map_bodies(rewritten, visit_new_branch)

    def _takes(self, gate: JaxprEqn) -> bool:
        # An equation keeps its results when an earlier rewrite changes its operands.
        return self.only is None or gate.outvars[0] is self.only.outvars[0]


def _describe(move: Move) -> str:
    conds = "one cond" if len(move.regions) == 1 else f"{len(move.regions)} conds"
    saving = f", which can skip about {move.flops:.2g} flops" if move.flops else ""
    return f"moved the work that a predicate discards into {conds}{saving}"
