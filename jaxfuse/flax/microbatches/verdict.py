"""Whether a schedule is worth running, and what to tell the user of it."""

from collections import defaultdict
from collections.abc import Iterator

from jax.extend.core import JaxprEqn, Var

from jaxfuse.analysis import purity
from jaxfuse.context import Finding
from jaxfuse.flax.microbatches.schedule import Schedule
from jaxfuse.ir import nbytes, rule_for, user_line, variables, with_nested
from jaxfuse.ir.axis_rules import Partial
from jaxfuse.transforms.shards import runs_in_shard

# If more than this part of the activations exists whole, microbatches save too little.
_MOST_WHOLE = 0.5
# From this part on, it is reported.
_NOTABLE = 0.1
_WAY_OUT = "pass weight_fn to call loss_fn on each microbatch, and average the results"


def judge(chosen: Schedule, accumulate: int, devices: int) -> tuple[bool, list[Finding]]:
    """Whether to run the schedule, and not the gradient as it was traced."""
    if devices > 1 and not all(map(runs_in_shard, chosen.loops)):
        reason = "loss_fn holds work that names the whole mesh, so the batch is computed whole"
        return False, [Finding("declined", reason, hint=_WAY_OUT)]
    share, culprit = _whole_share(chosen)
    line, cause = (user_line(culprit), _cause(culprit)) if culprit else (None, "")
    if chosen.turns and accumulate == 1:
        message = f"{cause}, so the compiler splits the batch over the devices"
        return False, [Finding("applied", message, line)]
    if share > _MOST_WHOLE and culprit:
        message = f"{cause}, so the batch is computed whole"
        return False, [Finding("declined", message, line, _WAY_OUT)]
    where = f" on each of {devices} devices" if devices > 1 else ""
    plural = "es" * (accumulate > 1)
    findings = [Finding("applied", f"the batch runs as {accumulate} microbatch{plural}{where}")]
    if len(chosen.loops) > 1:
        turn = chosen.graph.eqns[min(chosen.turns)]
        message = "the gradient waits for all examples here, so the work before it runs twice"
        findings.append(Finding("applied", message, user_line(turn)))
    if share > _NOTABLE and culprit:
        message = f"{cause}, so about {share:.0%} of the activations exist for the whole batch"
        findings.append(Finding("declined", message, line, _WAY_OUT))
    return True, [*findings, *_whole_draws(chosen)]


def _whole_draws(chosen: Schedule) -> Iterator[Finding]:
    """Only where bits are a function of their position can a microbatch make its own."""
    with_rows = {var for var, _ in chosen.spread.axes}
    for index, eqn in enumerate(chosen.graph.eqns):
        is_whole = eqn.primitive.name == "random_bits" and index not in chosen.spread.rules
        if is_whole and with_rows.intersection(eqn.outvars):
            message = "random numbers are drawn for the whole batch, and kept"
            hint = "use Threefry keys with jax_threefry_partitionable, or pass weight_fn"
            yield Finding("declined", message, user_line(eqn), hint)
            return


def _cause(eqn: JaxprEqn) -> str:
    if effect := purity.impurity(eqn):
        return purity.why_opaque(eqn) or f"{effect.primitive.name} has an effect"
    if rule_for(eqn).axes or rule_for(eqn).form:
        return f"{eqn.primitive.name} needs all examples at once"
    return f"jaxfuse can't split {eqn.primitive.name} by example"


def _whole_share(chosen: Schedule) -> tuple[float, JaxprEqn | None]:
    """The part of the activations' bytes that exists whole, and the equation that causes most."""
    graph, made = chosen.graph, _activation_bytes(chosen)
    causes: dict[int, int] = {}  # For each equation that runs whole, the first that made it so.
    blamed: dict[int, int] = defaultdict(int)
    for index in sorted(chosen.whole - chosen.prologue):
        earlier = [causes[before] for before in graph.predecessors[index] if before in causes]
        if earlier or made[index] or index in chosen.turns:
            causes[index] = min(earlier, default=_mixer(chosen, index))
            blamed[causes[index]] += made[index]
    worst = max(blamed, key=blamed.__getitem__, default=None)
    return sum(blamed.values()) / max(sum(made), 1), None if worst is None else graph.eqns[worst]


def _activation_bytes(chosen: Schedule) -> list[int]:
    """For each equation, how much it makes of what grows with the batch."""
    graph, rules = chosen.graph, chosen.spread.rules
    activations, backward = {var for var, _ in chosen.spread.axes}, chosen.batch.backward(graph)
    made = []
    for index, eqn in enumerate(graph.eqns):
        inside: list[Var] = []
        if activations.intersection(variables(eqn.invars)):
            inside = [var for each in with_nested(eqn)[1:] for var in each.outvars]
            # Where the rows can't be followed, only the backward pass is taken to sum over them.
            if index not in rules and index not in backward:
                activations.update(eqn.outvars)
        made.append(sum(map(nbytes, [*inside, *activations.intersection(eqn.outvars)])))
    return made


def _mixer(chosen: Schedule, index: int) -> int:
    """The reduction over the batch that an equation waits for, or else the equation itself."""
    for before in chosen.graph.predecessors[index]:
        rule = chosen.spread.rules.get(before)
        if rule and all(isinstance(part, Partial) for part in rule.results):
            return before
    return index
