"""The one estimate of what a program costs on each device. Only XLA and a clock know the truth."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence

from jax.extend.core import ClosedJaxpr
from jax.sharding import Sharding

from jaxfuse import _jax
from jaxfuse.analysis.shardings import Shardings
from jaxfuse.cost import ordering
from jaxfuse.cost.computation import Computation, reused_outputs
from jaxfuse.cost.fusion import Kernel, fuse, total_bytes
from jaxfuse.cost.operations import Value
from jaxfuse.cost.target import Target
from jaxfuse.cost.timeline import Timeline
from jaxfuse.cost.work import expected_trips, seconds_of_work
from jaxfuse.ir import Control, Family


@dataclasses.dataclass(frozen=True, slots=True)
class Work:
    """What adds up over kernels and trips. Each branch of a `cond` counts as equally likely."""

    seconds: float = 0
    flops: float = 0
    bytes_sent: float = 0
    launches: float = 0
    open_seconds: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(*map(operator.add, _parts(self), _parts(other)))

    def __mul__(self, times: float) -> "Work":
        return Work(*(times * part for part in _parts(self)))


_parts = operator.attrgetter(*(field.name for field in dataclasses.fields(Work)))


@dataclasses.dataclass(frozen=True)
class Estimate:
    """One call on one device. A `while` with no bound counts two trips.

    Attributes:
        open_seconds: The part of `seconds` that is spent in such loops, and may be any multiple.
        held_bytes: The arguments, and the results that reuse none.
    """

    seconds: float
    flops: float
    bytes_sent: float
    launches: float
    open_seconds: float
    held_bytes: int
    timeline: Timeline = dataclasses.field(repr=False)
    inputs: Sequence[Value] = dataclasses.field(repr=False)

    @property
    def temporary_bytes(self) -> int:
        return self.timeline.peak

    @property
    def peak_bytes(self) -> int:
        return self.held_bytes + self.temporary_bytes


def estimate(
    jaxpr: ClosedJaxpr,
    target: Target,
    *,
    devices: int = 1,
    in_shardings: Sequence[Sharding | None] = (),
    aliases: Mapping[int, int] | None = None,
    frugal: bool = False,
) -> Estimate:
    """The time that this takes is linear in the size of the jaxpr.

    Args:
        aliases: For each donated input, the output that takes its buffer.
        frugal: Whether the compiler gets its `frugal_options`.
    """
    model = _Model(target, Shardings(jaxpr, in_shardings, devices), frugal)
    computation = Computation(jaxpr, target, model.shardings)
    work, timeline = model.run(computation, aliases or {}, lends=True)
    reused = set((aliases or {}).values())
    results = [value for at, value in enumerate(computation.outputs) if at not in reused]
    held = total_bytes(computation.inputs) + total_bytes(results)
    work += Work(target.seconds_to_hold(timeline.peak))
    totals = dataclasses.asdict(work)
    return Estimate(**totals, held_bytes=held, timeline=timeline, inputs=computation.inputs)


@dataclasses.dataclass(frozen=True)
class _Model:
    target: Target
    shardings: Shardings
    frugal: bool

    def run(
        self, computation: Computation, aliases: Mapping[int, int], lends: bool
    ) -> tuple[Work, Timeline]:
        kernels, stored = fuse(computation, self.target.compiler)
        overwrites = {stored[new]: old for new, old in reused_outputs(computation, aliases).items()}
        outputs = set(stored.values())
        work, inner = Work(), {}
        for kernel in kernels:
            if view := kernel.root.view:
                in_place = [value in overwrites for value in kernel.root.results]
                own, inner[kernel] = self._control(view, in_place)
            else:
                own = self._work(kernel)
            work, kernel.launches = work + own, own.launches
        graph = ordering.Dependencies(kernels, overwrites)
        work += Work(self.target.collective_seconds * _rounds_of_collectives(graph))
        if self.frugal:
            order = ordering.depth_first(graph)
        elif self.target.compiler.breadth_first:
            order = ordering.breadth_first(graph)
        else:
            order = ordering.thrifty(graph, outputs)
        fresh = outputs - overwrites.keys() if lends else ()
        share = self.target.compiler.contested_copies[self.frugal]
        contested = ordering.contested(kernels, overwrites) if share else ()
        copies = {value: int(share * value.nbytes) for value in contested}
        work += Work(2 * total_bytes(copies) / self.target.bandwidth)
        return work, Timeline([kernels[at] for at in order], outputs, fresh, copies, inner)

    def _control(self, view: Control, in_place: Sequence[bool]) -> tuple[Work, Timeline]:
        loop = view if view.is_loop else None
        runs = [
            self.run(
                Computation(body, self.target, self.shardings, loop),
                view.threaded,
                not loop and not any(in_place),
            )
            for body in view.branches
        ]
        each = sum((work for work, _ in runs), Work()) * (1 / len(runs))
        if view.test:
            each += self.run(Computation(view.test, self.target, self.shardings), {}, False)[0]
        steering = self.target.launch_seconds if view.trips and loop else self.target.branch_seconds
        work = (each + Work(steering)) * expected_trips(view)
        if view.most_trips is None:  # Its test runs once more than its body.
            work = dataclasses.replace(work, open_seconds=work.seconds) + Work(steering)
        return work, max((timeline for _, timeline in runs), key=lambda timeline: timeline.peak)

    def _work(self, kernel: Kernel) -> Work:
        target, root = self.target, kernel.root
        if root.family is Family.IDENTITY:
            return Work()
        if root.sent is not None:
            return Work(root.sent / target.link_bandwidth, bytes_sent=root.sent)
        if target.host_bandwidth and root.eqn and root.eqn.primitive.name == "device_put":
            values = (*root.operands, *root.results)
            if any(_jax.is_on_host(value.atom.aval) for value in values):
                return Work(total_bytes(values) / target.host_bandwidth, launches=1)
        touched = [*kernel.reads.items(), *((value, value.nbytes) for value in root.results)]
        moved = sum(
            count * target.share_from_memory(value.nbytes if value.producer else None)
            for value, count in touched
        )
        if root.family is Family.UPDATE:  # It touches only the part that it writes.
            moved = 2 * sum(
                count for value, count in kernel.reads.items() if value is not kernel.sources[0]
            )
        computing = kernel.flops / target.elementwise_flops
        if root.eqn and root.flops:
            computing += seconds_of_work(root.eqn, root.flops, target)
        busy = max(computing, moved / target.bandwidth)
        seconds = target.launch_seconds + busy + min(busy, target.wake_seconds)
        return Work(seconds, kernel.flops + root.flops, launches=1)


def _rounds_of_collectives(graph: ordering.Dependencies) -> int:
    """The longest chain of them. XLA combines those that don't wait for each other."""
    rounds: list[int] = []
    for kernel, before in zip(graph.kernels, graph.before):
        rounds.append(bool(kernel.root.sent) + max((rounds[at] for at in before), default=0))
    return max(rounds, default=0)
