"""Choosing XLA's scheduler, on a platform that has one for memory and one for overlap."""

import dataclasses

from jax.extend.core import ClosedJaxpr

from jaxfuse.context import Context, target_of
from jaxfuse.transforms.actions import Forced


@dataclasses.dataclass(frozen=True)
class ScheduleForMemory(Forced):
    name = "XLA's memory-saving scheduler"
    hint = 'policy="always" asks for it anyway'
    aim = "memory"

    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        if not context.nested and (options := target_of(context).compiler.frugal_options):
            context.compiler_options.update(options)
            context.applied("XLA schedules for memory rather than for overlap")
        return jaxpr


def schedule_as_usual(context: Context) -> None:
    """The other scheduler puts weight gradients off, which keeps each recomputed value alive."""
    for name in target_of(context).compiler.frugal_options:
        if context.compiler_options.pop(name, None):
            context.applied("XLA schedules for overlap after all, which frees the copies sooner")
