"""Which inputs are donated, and which outputs take their buffers."""

import dataclasses
import itertools
import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence

from jax.extend.core import ClosedJaxpr
from jax.sharding import Sharding

from jaxfuse import _jax
from jaxfuse._jax.dispatch import Call
from jaxfuse.context import Finding
from jaxfuse.donation.state import Match, buffer_type, find_state
from jaxfuse.ir import Graph

# A quoted key may hold dots and brackets.
_PATH_PART = re.compile(r"\['.*?'\]|[.\[]?[^.\[]+")


@dataclasses.dataclass(frozen=True)
class Donation:
    """For each donated input, the output that takes its buffer; and what to report."""

    donated: tuple[bool, ...]
    aliases: dict[int, int]
    # Whether JAX, which pairs by shape and order, would choose other outputs.
    reordered: bool = False
    findings: tuple[Finding, ...] = ()


# Given a call and the subtrees of its inputs that look like state, those that are.
StateFilter = Callable[[Call, list[Match]], list[Match]]


def plan_donation(
    call: Call, donate: bool | str, state_filter: StateFilter | None = None
) -> Donation:
    """What `donate` adds to the user's own `donate_argnums`."""
    jaxpr, by_user = call.program.jaxpr, call.program.donated
    findings = []
    aliases: dict[int, int] = {}
    if not (donate or any(by_user)):
        return Donation(by_user, aliases)
    # JAX drops the other inputs before it pairs.
    read = range(len(by_user)) if call.keeps_unused else _read_inputs(jaxpr)
    if donate:
        unsafe = _might_change_memory(call)
        matches, unclear = find_state(jaxpr, call.in_tree, call.out_tree)
        for inputs, outputs in state_filter(call, matches) if state_filter else matches:
            pairs = {i: o for i, o in zip(inputs, outputs) if _can_alias(call, i, o)}
            aliases |= {i: o for i, o in pairs.items() if i not in unsafe}
            if taken := [i for i in inputs if i in aliases]:
                findings.append(Finding("applied", f"donated {_path(call, taken)}"))
            if moved := [i for i in inputs if i not in pairs and not by_user[i]]:
                reason = f"{_path(call, moved)} comes back in another sharding or memory"
                findings.append(Finding("declined", reason, hint="place it as it is returned"))
            if risky := [i for i in pairs if i in unsafe and not by_user[i]]:
                reason = f"JAX might give {_path(call, risky)} to a result in another memory"
                findings.append(
                    Finding("declined", reason, hint="state in_shardings and out_shardings")
                )
        if donate == "all":
            others = sorted(set(read) - unsafe, key=lambda i: (not by_user[i], i))
            spare = _pair_in_order(call, others, aliases)
            findings += [Finding("applied", f"donated {call.input_names[i]}") for i in spare]
            aliases |= spare
        findings += [_unclear(call, group) for group in unclear if group[0][0] not in aliases]
        if not findings:
            reason = "no argument comes back with the same structure and types"
            findings.append(Finding("declined", reason, hint="return the updated state"))
    donated = tuple(user or i in aliases for i, user in enumerate(by_user))
    if not any(donated):
        return Donation(donated, {}, findings=tuple(findings))
    by_jax = _pair_in_order(call, [i for i in read if donated[i]], {})
    if not donate:
        return Donation(donated, by_jax)
    aliases = {i: aliases[i] for i in read if i in aliases}
    aliases |= _pair_in_order(call, [i for i in read if by_user[i]], aliases)
    reordered = aliases != by_jax and call.takes_aliases
    return Donation(donated, aliases, reordered, tuple(findings))


def _read_inputs(jaxpr: ClosedJaxpr) -> list[int]:
    graph = Graph(_jax.without_dead_code(jaxpr))
    return [
        i for i, var in enumerate(graph.invars) if graph.consumers(var) or var in graph.returned
    ]


def _might_change_memory(call: Call) -> set[int]:
    """Where JAX pairs, it heeds memories only if it knows every sharding."""
    if call.states_every_sharding or call.takes_aliases:
        return set()
    memories = defaultdict(set)
    for aval, stated in zip(call.out_avals, call.out_shardings):
        if isinstance(aval, _jax.ShapedArray):
            memories[buffer_type(aval)].add(_jax.memory_space(aval, stated))
    return {i for i, aval in enumerate(call.in_avals) if len(memories[buffer_type(aval)]) > 1}


def _can_alias(call: Call, source: int, target: int) -> bool:
    before, after = call.in_avals[source], call.out_avals[target]
    stated: Sharding | None = call.out_shardings[target]
    given = call.in_shardings[source]
    # XLA aborts the process if a result takes a buffer in another memory.
    if _jax.memory_space(before, given) != _jax.memory_space(after, stated):
        return False
    if stated is None:
        return before.sharding.spec == after.sharding.spec
    if given is None:
        return stated.is_fully_replicated
    return stated.is_equivalent_to(given, before.ndim)


def _pair_in_order(call: Call, inputs: Iterable[int], taken: dict[int, int]) -> dict[int, int]:
    """Pairs those of `inputs` that aren't taken with the first free outputs of their types."""
    used = set(taken.values())
    free: dict[Hashable, deque[int]] = defaultdict(deque)
    for index, aval in enumerate(call.out_avals):
        if index not in used:
            free[buffer_type(aval)].append(index)
    pairs = {}
    for index in inputs:
        outputs = free[buffer_type(call.in_avals[index])]
        if index not in taken and outputs and _can_alias(call, index, outputs[0]):
            pairs[index] = outputs.popleft()
    return pairs


def _path(call: Call, leaves: Sequence[int]) -> str:
    """The pytree path that the leaves share."""
    first, last = call.input_names[leaves[0]], call.input_names[leaves[-1]]
    if len(leaves) == 1:
        return first
    parts = zip(_PATH_PART.findall(first), _PATH_PART.findall(last))
    shared = "".join(a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], parts))
    return f"{shared} ({len(leaves)} arrays)"


def _unclear(call: Call, group: Sequence[range]) -> Finding:
    names = " and ".join(_path(call, leaves) for leaves in group)
    which = "which of" if len(group) > 1 else "whether"
    reason = f"can't tell {which} {names} is state, so it is not donated"
    return Finding("declined", reason, hint="name the state with donate_argnums")
