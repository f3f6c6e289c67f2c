"""The command line: `python -m jaxfuse demo`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from jaxfuse.demo.text import TextError, read_corpus


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxfuse")
    summary = "train a small transformer under jax.jit and under fuse, and compare"
    demo = parser.add_subparsers(required=True).add_parser(
        "demo", help=summary, description=summary
    )
    demo.add_argument(
        "--text", type=Path, metavar="FILE", help="UTF-8 text (default: the Python manual)"
    )
    demo.add_argument("--steps", type=int, default=15, metavar="N", help="default: %(default)s")
    options = parser.parse_args(argv)
    if options.steps < 1:
        sys.exit(f"error: --steps must be at least 1, but got {options.steps}")
    try:
        corpus = read_corpus(options.text)
    except TextError as error:
        sys.exit(f"error: {error}")

    from jaxfuse.demo.comparison import compare  # Flax loads slowly, and bad input needn't wait.

    if disagreement := compare(corpus, options.steps):
        sys.exit(f"error: {disagreement}")


if __name__ == "__main__":
    main()
