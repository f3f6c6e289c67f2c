"""Live memory over the program, drawn with matplotlib."""

from typing import Any

import numpy as np

from jaxfuse.arguments import format_bytes
from jaxfuse.errors import JaxfuseError
from jaxfuse.report.data import ReportData


def draw(report: ReportData, ax: Any) -> Any:
    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise JaxfuseError("plot() needs matplotlib: pip install matplotlib") from error
        _, ax = pyplot.subplots(figsize=(7, 3.2), layout="constrained")
    for name, side in report.sides.items():
        live = np.array(side.estimated_live_bytes) / 2**20
        progress = np.linspace(0, 100, len(live))
        label = f"{name} (refused by the compiler)"
        if side.figures:
            label = f"{name} (compiled: {format_bytes(side.figures.temporary_bytes)})"
        [line] = ax.plot(progress, live, label=label, drawstyle="steps-mid")
        ax.fill_between(progress, live, step="mid", alpha=0.15, color=line.get_color())
    ax.set_title(report.title, parse_math=False, usetex=False)
    ax.set(xlabel="Equations run (%), one trip of each loop", ylabel="Temporaries (MiB, estimated)")
    ax.set(xlim=(0, 100), ylim=(0, None))
    ax.legend()
    return ax.figure
