"""A line of the user's code, as text."""

import linecache
import os

_CODE_WIDTH = 60


def describe_line(line: tuple[str, int]) -> str:
    filename, number = line
    code = linecache.getline(filename, number).strip()
    code = code if len(code) <= _CODE_WIDTH else f"{code[: _CODE_WIDTH - 3]}..."
    return f"{os.path.basename(filename)}:{number}" + (f": {code}" if code else "")
