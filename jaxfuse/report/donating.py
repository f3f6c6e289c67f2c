"""What `donate=True` would save a step that doesn't donate its state."""

import math
import re
from collections.abc import Collection

from jaxfuse._jax.dispatch import Call
from jaxfuse.arguments import format_bytes
from jaxfuse.context import Finding
from jaxfuse.ir import nbytes
from jaxfuse.report import Report, with_section

# A saving of this part of the peak is among a report's first lines.
_WORTH_NAMING = 0.02


def with_donation_advice(report: Report, call: Call, state: Collection[int]) -> Report:
    """`state` are the inputs that only `donate=True` would donate."""
    if not (saved := sum(_on_one_device(call, at) for at in state)):
        return report
    saving = f"donate=True would save up to {format_bytes(saved)}"
    arguments = dict.fromkeys(re.split(r"[.\[]", call.input_names[at])[0] for at in state)
    message = f"{saving}: results would take buffers of {', '.join(arguments)}"
    finding = Finding("declined", message, hint="those arrays are then deleted by each call")
    figures = report._data.fuse.figures
    is_notable = not figures or saved >= _WORTH_NAMING * figures.peak_bytes
    return with_section(report, "donate", [finding], [f"{saving}."] * is_notable)


def _on_one_device(call: Call, at: int) -> int:
    var, sharding = call.program.jaxpr.jaxpr.invars[at], call.in_shardings[at]
    if sharding is None or not nbytes(var):
        return nbytes(var)
    shape = var.aval.shape
    return nbytes(var) * math.prod(sharding.shard_shape(shape)) // math.prod(shape)
