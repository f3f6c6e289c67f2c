"""`SelectToCond`: work that a scalar predicate throws away moves into a `cond`.

h = dot_general x w                 y = cond flag
t = tanh h                    ->          { x w -> x }
y = select_n flag x t                     { x w -> tanh (dot_general x w) }
"""

import dataclasses
from collections.abc import Iterator

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfuse.analysis.uniformity import Uniformity
from jaxfuse.context import Context, target_of
from jaxfuse.ir import Form, Graph, Scope, Site, descend, form_of
from jaxfuse.ir.inlining import map_bodies
from jaxfuse.transforms.actions import Action
from jaxfuse.transforms.select_to_cond.legality import FORCE, describe
from jaxfuse.transforms.select_to_cond.planning import Move, plan
from jaxfuse.transforms.select_to_cond.rewriting import resolve_constant_conds, rewrite

# Each level costs another walk over the equations.
_MAX_NESTED_PREDICATES = 4


@dataclasses.dataclass(frozen=True)
class MoveIntoConds(Action):
    """Moves the work of every predicate, or only of the one whose first select is at `gate`."""

    forced: bool
    gate: Site | None = None

    name, hint, aim = "a cond", FORCE, "skipping"

    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        return self._rewrite(jaxpr, context, [])

    def fallbacks(self, jaxpr: ClosedJaxpr, context: Context) -> Iterator[Action]:
        self._rewrite(jaxpr, context, gates := list[Site]())
        yield from (MoveIntoConds(self.forced, gate) for gate in gates if len(gates) > 1)

    def _rewrite(self, jaxpr: ClosedJaxpr, context: Context, gates: list[Site]) -> ClosedJaxpr:
        resolved, target = descend(jaxpr, resolve_constant_conds), target_of(context)
        uniformity = Uniformity(resolved)

        def visit(body: ClosedJaxpr, scope: Scope, depth: int = 1) -> ClosedJaxpr:
            graph = Graph(body)
            planned = plan(graph, uniformity, target, context.nested, self.forced)
            for obstacle, index in planned.declined:
                reason, hint = describe(obstacle, graph.eqns[index])
                context.declined(reason, graph.eqns[index], hint)
            moves = [
                m for m in planned.moves if depth > 1 or self.gate in (None, scope.site(m.gate))
            ]
            if not moves:
                return body
            for move in moves:
                context.applied(_describe(move), graph.eqns[move.gate])
                gates.extend([scope.site(move.gate)] * (depth == 1))
            rewritten = rewrite(graph, moves, context.nested, target)
            if depth >= _MAX_NESTED_PREDICATES:
                return rewritten
            old_conds = {id(eqn.params.get("branches")) for eqn in body.eqns}

            def visit_new_branch(branch: ClosedJaxpr, eqn: JaxprEqn) -> ClosedJaxpr:
                new = form_of(eqn) is Form.COND and id(eqn.params["branches"]) not in old_conds
                return visit(branch, scope, depth + 1) if new else branch

            uniformity.read(rewritten)
            return map_bodies(rewritten, visit_new_branch)

        rewritten = descend(resolved, visit)
        return jaxpr if rewritten is resolved else rewritten


def _describe(move: Move) -> str:
    conds = "one cond" if len(move.regions) == 1 else f"{len(move.regions)} conds"
    saving = f", which can skip about {move.flops:.2g} flops" if move.flops else ""
    return f"moved the work that a predicate discards into {conds}{saving}"
