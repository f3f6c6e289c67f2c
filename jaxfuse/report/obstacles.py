"""Why the largest values at a peak stay whole."""

from collections import Counter
from collections.abc import Iterator, Sequence

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxfuse._jax import Atom
from jaxfuse.analysis import purity
from jaxfuse.analysis.dimensions import axis_rules_of
from jaxfuse.analysis.inflation import LIGHT
from jaxfuse.arguments import format_bytes
from jaxfuse.context import Finding
from jaxfuse.cost import Estimate
from jaxfuse.ir import Graph, bodies, form_of, reachable, rule_for, size, user_line, variables, walk
from jaxfuse.report.locations import describe_line

_NAMED = 3
# A value is named if it takes this part of the temporaries, with those of its type.
_SHARE = 0.1


def obstacles(jaxpr: ClosedJaxpr, estimate: Estimate, findings: Sequence[Finding]) -> Iterator[str]:
    """`findings` may know of a tie, which no one equation shows."""
    weights, examples = Counter[str](), dict[str, list[Var]]()
    for value in (each.value for each in estimate.timeline.at_peak_in_full()):
        if isinstance(var := value.atom, Var):
            weights[kind := var.aval.str_short(short_dtypes=True)] += value.nbytes
            examples.setdefault(kind, []).append(var)
    every = [jaxpr, *(body for eqn, _ in walk(jaxpr) for body in bodies(eqn))]
    homes = {var: body for body in every for eqn in body.eqns for var in eqn.outvars}
    for place, (kind, weight) in enumerate(weights.most_common(_NAMED)):
        if (place and weight < _SHARE * weights.total()) or not (
            own := [var for var in examples[kind] if var in homes]
        ):
            continue
        graph = Graph(homes[own[0]])
        own = [var for var in own if var in graph.producer]
        blocker = _blocker(graph, own)
        cause, eqn = blocker or _lifetime(graph, own[0])
        line = user_line(eqn) or user_line(graph.eqns[graph.producer[own[0]]])
        ties = (each for each in findings if each.message.startswith(f"{kind} stays whole: "))
        if not blocker and (tie := next(ties, None)):
            cause, line = tie.message.partition(": ")[2], tie.line
        yield f"{kind}, {format_bytes(weight)} in all: {cause}"
        if line:
            yield f"  {describe_line(line)}"


def _blocker(graph: Graph, values: Sequence[Var]) -> tuple[str, JaxprEqn] | None:
    """What can't make or read a tile of one of these, or of what light work turns them into."""

    def touching(var: Var) -> list[JaxprEqn]:
        return [graph.eqns[at] for at in (*graph.producers([var]), *graph.consumers(var))]

    def alike(var: Var) -> Iterator[Var]:
        light = (eqn for eqn in touching(var) if rule_for(eqn).family in LIGHT)
        others = variables(atom for eqn in light for atom in (*eqn.invars, *eqn.outvars))
        return (each for each in others if size(each) == size(var) and each in graph.producer)

    for var in sorted(reachable(values, alike), key=graph.producer.__getitem__):
        for eqn in touching(var):
            if cause := _why_whole(eqn, var):
                return cause, eqn
    return None


def _lifetime(graph: Graph, var: Var) -> tuple[str, JaxprEqn]:
    maker = graph.eqns[graph.producer[var]]
    if not (readers := graph.consumers(var)):
        return f"{maker.primitive.name} makes it for a loop or a call to hand on", maker
    last = graph.eqns[readers[-1]]
    return (
        f"{maker.primitive.name} makes it, and it is kept until {last.primitive.name} reads it",
        last,
    )


def _why_whole(eqn: JaxprEqn, var: Atom) -> str | None:
    name, atoms = eqn.primitive.name, (*eqn.invars, *eqn.outvars)
    if form_of(eqn):
        inner = (each for each in purity.contents(eqn) if not form_of(each))
        pairs = ((each, x) for each in inner for x in (*each.invars, *each.outvars))
        found = (_why_whole(each, x) for each, x in pairs if size(x) == size(var))
        return next(filter(None, found), None)
    position = next(at for at, each in enumerate(atoms) if each is var)
    parts = ((*rule.operands, *rule.results)[position] for rule in axis_rules_of(eqn, indexed=True))
    if any(isinstance(part, int) and var.aval.shape[part] > 1 for part in parts):
        return None
    if purity.why_opaque(eqn):
        return purity.why_opaque(eqn)
    if purity.impurity(eqn):
        return f"{name} has an effect, and so runs once"
    if rule_for(eqn).axes or purity.collectives(eqn):
        return f"{name} needs all of it at once"
    return f"jaxfuse can't cut {name} into tiles"
