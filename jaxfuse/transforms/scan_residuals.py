"""What one `scan` stacks for a later one, which reads it trip for trip."""

import dataclasses
from collections.abc import Callable, Iterator

from jax.extend.core import ClosedJaxpr, Var

from jaxfuse import _jax
from jaxfuse.ir import Form, Graph, Scope, form_of, nbytes, variables
from jaxfuse.ir.loops import Loop
from jaxfuse.ir.scopes import rewrite_bodies


@dataclasses.dataclass(frozen=True)
class ScanResiduals:
    """Results of the `writer` loop that only the `reader` loop reads.

    Attributes:
        residuals: For each such result, what the writer's body calls one trip's value.
    """

    graph: Graph
    writer: int
    reader: int
    residuals: dict[Var, Var]

    @property
    def loops(self) -> tuple[Loop, Loop]:
        return Loop(self.graph.eqns[self.writer]), Loop(self.graph.eqns[self.reader])

    @property
    def nbytes(self) -> int:
        return sum(map(nbytes, self.residuals))


def scan_residuals(graph: Graph, reader: int) -> Iterator[ScanResiduals]:
    """One for each loop that stacks values for this one."""
    later = Loop(graph.eqns[reader])
    read = {*variables(later.xs)} - {*variables([*later.consts, *later.init]), *graph.returned}
    for writer in dict.fromkeys(graph.producers(later.xs)):
        if form_of(graph.eqns[writer]) is not Form.SCAN:
            continue
        earlier = Loop(graph.eqns[writer])
        named = zip(earlier.ys, earlier.split_results(earlier.view.body.jaxpr.outvars)[1])
        residuals = {
            y: var
            for y, var in named
            if y in read and isinstance(var, Var) and list(graph.consumers(y)) == [reader]
        }
        arrays = all(isinstance(atom.aval, _jax.ShapedArray) for atom in earlier.eqn.invars)
        if residuals and arrays and not earlier.view.body.consts:
            yield ScanResiduals(graph, writer, reader, residuals)


def rewrite_scan_residuals(
    jaxpr: ClosedJaxpr,
    rewrite: Callable[[ScanResiduals, Scope], ClosedJaxpr | None],
    scope: Scope | None = None,
    inside: bool = True,
) -> ClosedJaxpr:
    """Applies `rewrite` to residuals of each loop of the backward pass, from the outside in.

    It returns `None` to leave one as it is, and must keep the backward loops in their order.
    """
    scope = scope or Scope()
    # Equations in a body don't say that they belong to the backward pass.
    within = any(map(_jax.is_backward, scope.parents))

    def readers(jaxpr: ClosedJaxpr) -> list[int]:
        scans = (i for i, eqn in enumerate(jaxpr.eqns) if form_of(eqn) is Form.SCAN)
        long = (i for i in scans if Loop(jaxpr.eqns[i]).length > 1)
        return [i for i in long if within or _jax.is_backward(jaxpr.eqns[i])]

    graph = None
    # From the last, since a rewrite may put new loops beside its reader.
    for nth in reversed(range(len(found := readers(jaxpr)))):
        graph = graph or Graph(jaxpr)
        results = (rewrite(each, scope) for each in scan_residuals(graph, found[nth]))
        if (changed := next(filter(None, results), None)) is not None:
            jaxpr, graph, found = changed, None, readers(changed)
    if not inside:
        return jaxpr
    return rewrite_bodies(
        jaxpr, scope, lambda body, own: rewrite_scan_residuals(body, rewrite, own)
    )
