"""A line of the user's code, as text."""

import linecache
import os
import textwrap

_CODE_WIDTH = 60


def describe_line(line: tuple[str, int]) -> str:
    filename, number = line
    code = textwrap.shorten(linecache.getline(filename, number), _CODE_WIDTH, placeholder=" ...")
    return f"{os.path.basename(filename)}:{number}" + (f": {code}" if code else "")
