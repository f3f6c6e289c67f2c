"""The peaks that other limits would lead to, and what they would cost."""

import numpy as np

from jaxfuse.planner.limit import Fit, Measured
from jaxfuse.planner.search import Settings
from jaxfuse.report.data import Alternative

# So many limits are planned for, between the usual peak and the least.
_SAMPLES = 3
# A program is listed if it is smaller by this part than all that are faster.
_DISTINCT = 0.03


def in_reach(fit: Fit) -> list[Alternative]:
    """The largest peak first. It plans more, and compiles nothing."""
    shrinker, own = fit.shrinker, _alternative(fit, fit.settings)
    ends = shrinker.usual, shrinker.smallest[0]
    aims = np.geomspace(*(max(shrinker.size(each), 1) for each in ends), num=_SAMPLES + 2)[1:-1]  # type: ignore[call-overload]
    others = (_alternative(fit, each) for each in (*ends, *map(shrinker.fastest, aims)) if each)
    distinct = [each for each in others if abs(each.peak_bytes / own.peak_bytes - 1) > _DISTINCT]
    kept: list[Alternative] = []
    for each in sorted([own, *distinct], key=lambda each: each.time_ratio):
        if each is own or all(each.peak_bytes < (1 - _DISTINCT) * k.peak_bytes for k in kept):
            kept.append(each)
    return sorted(kept, key=lambda each: -each.peak_bytes)


def _alternative(fit: Fit, settings: Settings) -> Alternative:
    shrinker = fit.shrinker
    compiled = fit.tries.get(shrinker.search.best(settings).program)
    return Alternative(
        max(fit.peak_of(settings), 1),
        shrinker.seconds(settings) / (shrinker.seconds(()) or 1),
        shrinker.flops(settings) / (shrinker.flops(()) or 1),
        is_compiled=isinstance(compiled, Measured),
        is_chosen=settings == fit.settings,
    )
