"""Work that a scalar predicate throws away moves into `lax.cond`."""

import dataclasses
import functools
from typing import Literal

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfuse.arguments import check_choice
from jaxfuse.context import Context
from jaxfuse.graph import Graph, Scope, descend, nbytes
from jaxfuse.graph.inlining import map_bodies
from jaxfuse.graph.scheduling import FRUGAL_SCHEDULER
from jaxfuse.graph.uniformity import Uniformity
from jaxfuse.passes.select_to_cond.legality import Obstacle, describe
from jaxfuse.passes.select_to_cond.memory import needs_frugal_scheduler, peak_bytes
from jaxfuse.passes.select_to_cond.planning import Move, plan
from jaxfuse.passes.select_to_cond.rewriting import resolve_constant_conds, rewrite

_MAX_MEMORY_GROWTH = 0.15
# Each of these costs another pass over the equations.
_MAX_MEMORY_TRIALS = 8
_MAX_NESTED_PREDICATES = 4


@dataclasses.dataclass(frozen=True)
class SelectToCond:
    """Skips the work whose only use is to be discarded by a scalar predicate.

    That is the unpicked side of `jnp.where(flag, ...)`, a product with a false bool, and the
    backward work that either feeds with zeros.

    Args:
        policy: `"profitable"` leaves work that is cheap or only elementwise, or whose `cond`
            would raise peak memory by more than 15%. `"always"` moves whatever may move.
    """

    policy: Literal["profitable", "always"] = "profitable"

    def __post_init__(self) -> None:
        check_choice("policy", self.policy, "profitable", "always")

    def run(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        resolved = descend(jaxpr, resolve_constant_conds)
        rewritten = descend(resolved, _Rewriter(resolved, context, self.policy == "always").visit)
        if rewritten is resolved:
            return jaxpr
        may_schedule = context.platform == "cpu" and not context.nested and bool(rewritten.eqns)
        if may_schedule and needs_frugal_scheduler(Graph(rewritten)):
            context.compiler_options.update(FRUGAL_SCHEDULER)
            context.applied("XLA schedules for memory, so that the work in a cond takes turns")
        return rewritten


@dataclasses.dataclass
class _Rewriter:
    program: ClosedJaxpr
    context: Context
    forced: bool

    def __post_init__(self) -> None:
        self._uniformity = Uniformity(self.program)

    def visit(self, jaxpr: ClosedJaxpr, scope: Scope, depth: int = 1) -> ClosedJaxpr:
        graph = Graph(jaxpr)
        planned = plan(graph, self._uniformity, self.context, self.forced)
        for reason, index in planned.declined:
            self._decline(reason, graph.eqns[index])
        if not planned.moves:
            return jaxpr
        moves, rewritten = self._within_memory(graph, scope, planned.moves)
        for move in moves:
            self.context.applied(_describe(move), graph.eqns[move.gate])

        old_conds = {id(eqn.params.get("branches")) for eqn in jaxpr.eqns}

        def visit_new_branch(body: ClosedJaxpr, eqn: JaxprEqn) -> ClosedJaxpr:
            new = eqn.primitive.name == "cond" and id(eqn.params["branches"]) not in old_conds
            return self.visit(body, scope.enter(eqn), depth + 1) if new else body

        if not moves or depth >= _MAX_NESTED_PREDICATES:
            return rewritten
        self._uniformity.read(rewritten)
        return map_bodies(rewritten, visit_new_branch)

    def _within_memory(
        self, graph: Graph, scope: Scope, moves: tuple[Move, ...]
    ) -> tuple[list[Move], ClosedJaxpr]:
        rewritten = rewrite(graph, moves, self.context.nested)
        if self.forced:
            return list(moves), rewritten
        limit = self._peak(graph, scope) + self._spare_bytes
        if self._peak(Graph(rewritten), scope) <= limit:
            return list(moves), rewritten
        kept: list[Move] = []
        rewritten = graph.jaxpr
        for number, move in enumerate(moves):
            if len(moves) > 1 and number < _MAX_MEMORY_TRIALS:
                trial = rewrite(graph, [*kept, move], self.context.nested)
                if self._peak(Graph(trial), scope) <= limit:
                    kept.append(move)
                    rewritten = trial
                    continue
            self._decline(Obstacle.MEMORY, graph.eqns[move.gate])
        return kept, rewritten

    @functools.cached_property
    def _spare_bytes(self) -> float:
        graph = Graph(self.program)
        return _MAX_MEMORY_GROWTH * (sum(map(nbytes, graph.invars)) + self._peak(graph, Scope()))

    def _peak(self, graph: Graph, scope: Scope) -> int:
        if scope.parents:  # A body writes its results into buffers that exist either way.
            return peak_bytes(graph, range(len(graph.outvars)))
        return peak_bytes(graph, set(self.context.aliases.values()))

    def _decline(self, obstacle: Obstacle, eqn: JaxprEqn) -> None:
        reason, hint = describe(obstacle, eqn)
        self.context.declined(reason, eqn, hint)


def _describe(move: Move) -> str:
    conds = "one cond" if len(move.regions) == 1 else f"{len(move.regions)} conds"
    saving = f", which can skip about {move.work:.2g} flops" if move.work else ""
    return f"moved the work that a predicate discards into {conds}{saving}"
