"""Checks of arguments, and figures as text, for errors and reports."""

import math
import numbers
from typing import Any

import humanfriendly


def check_choice(name: str, value: Any, *choices: Any) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, but got {value!r}")


def check_count(name: str, value: Any) -> None:
    """Requires a whole number of at least 1."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a positive integer, but got {value!r}")
    if int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, but got {value!r}")


def format_bytes(count: float) -> str:
    return humanfriendly.format_size(round(count), binary=True)


def format_flops(count: float) -> str:
    power = min(int(math.log10(max(count, 1))) // 3, 6)
    return f"{count / 1000**power:.3g} {' kMGTPE'[power].strip()}FLOP"
