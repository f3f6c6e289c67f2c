"""Compiling a program that may be too large for the compiler.

A GPU's compiler tries kernels out on real buffers, so it can fail on what wouldn't fit.
"""

import dataclasses

import jax

from jaxfuse import _jax
from jaxfuse._jax.dispatch import Call, Program


@dataclasses.dataclass(frozen=True)
class Refusal:
    """The compiler ran out of memory, with this message."""

    message: str


def spans_processes(call: Call) -> bool:
    return len({device.process_index for device in call.devices() or ()}) > 1


def compile_or_refusal(call: Call, program: Program) -> jax.stages.Compiled | Refusal:
    """Any other error of the compiler is raised. It waits for no other process."""
    lowered, devices = call.trace(program).lower(), call.devices()
    try:
        if devices and spans_processes(call):
            return _jax.compile_alone(lowered, devices[0].platform)
        return lowered.compile()
    except Exception as error:
        if not _jax.is_out_of_memory(error):
            raise
        return Refusal((str(error).strip() or type(error).__name__).splitlines()[0])
