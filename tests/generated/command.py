"""The command line of a long run."""

import argparse
import collections

from generated.families import FAMILIES, case_at
from generated.workers import outcomes

_PROGRESS_EVERY = 500
# Each should act in one program of twenty.
REWRITES = (
    *("SelectToCond", "TileRows", "CoalesceCollectives", "ChainUpdates", "ReleaseBuffers"),
    *("FuseElementwise", "FoldScatters", "BatchRepeats", "SinkIntoLoops", "SafeWhere", "donation"),
    *("SimplifyProducts", "SkipMasked"),
)


def described(outcome, seed, families=()):
    family, case = case_at(seed, outcome.number, families)
    error = " ".join(outcome.error.split())
    return f"{min(outcome.tags)}: number {outcome.number}, of {family}\n  {case!r}\n  {error:.400}"


def _options():
    parser = argparse.ArgumentParser(description="Checks generated programs against jax.jit.")
    parser.add_argument("count", type=int)
    parser.add_argument("seed", type=int)
    parser.add_argument("--first", type=int, default=0, help="the number of the first program")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument(
        "--families",
        nargs="+",
        choices=FAMILIES,
        default=(),
        metavar="FAMILY",
        help=f"of {', '.join(FAMILIES)}",
    )
    parser.add_argument("--stop-at-first-failure", action="store_true")
    parser.add_argument("--show-rejected", action="store_true", help="print what jit rejects too")
    return parser.parse_args()


def _summary(tally, seconds, failures):
    share = lambda tag: f"{tag} {tally[tag]} ({tally[tag] / tally['programs']:.1%})"
    rest = ", ".join(map(share, sorted(tally.keys() - {*REWRITES, "programs"}, key=str.swapcase)))
    kinds = [tag for tag in ("programs", "interpreted", "on a mesh") if tally[tag]]
    times = ", ".join(f"{tag} {1000 * seconds[tag] / tally[tag]:.0f}" for tag in kinds)
    lines = [
        f"programs {tally['programs']}: {rest}",
        f"acted: {', '.join(map(share, REWRITES))}",
        f"mean milliseconds of processor time: {times}",
    ]
    if failures:
        lines.append(f"failed: {', '.join(f'{name} {n}' for name, n in failures.most_common())}")
    return "\n  ".join(lines)


def main():
    options = _options()
    tally, seconds = collections.Counter(failed=0), collections.Counter()
    failures = collections.Counter()
    numbers = range(options.first, options.first + options.count)
    for outcome in outcomes(numbers, options.seed, options.families, options.jobs):
        tally.update(["programs", *outcome.tags])
        seconds.update(dict.fromkeys(["programs", *outcome.tags], outcome.seconds))
        if "failed" in outcome.tags:
            failures[case_at(options.seed, outcome.number, options.families)[0]] += 1
        if "failed" in outcome.tags or (outcome.error and options.show_rejected):
            print(described(outcome, options.seed, options.families), flush=True)
        if tally["failed"] and options.stop_at_first_failure:
            break
        if tally["programs"] % _PROGRESS_EVERY == 0 and tally["programs"] < options.count:
            print(_summary(tally, seconds, failures), flush=True)
    print(_summary(tally, seconds, failures))
    return int(tally["failed"] > 0)
