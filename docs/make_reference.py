"""Writes reference.md from the docstrings: `python docs/make_reference.py`."""

import inspect
import re
from pathlib import Path

import jaxfuse

PAGE = Path(__file__).with_name("reference.md")


def signature(name, member):
    hidden = member is jaxfuse.Report or member is jaxfuse.Pass
    if hidden or (isinstance(member, type) and issubclass(member, Exception | Warning)):
        return name
    if member is jaxfuse.Context:
        return f"{name}(...)"
    parameters = inspect.signature(member).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def entry(name, member):
    summary = re.split(r"\n\n(?:Example|Notes):", inspect.getdoc(member))[0]
    blocks = [f"{signature(name, member)}\n\n{summary}"]
    if member in (jaxfuse.Report, jaxfuse.Context, jaxfuse.Pass):
        methods = [(k, v) for k, v in vars(member).items() if callable(v) and k[0] != "_"]
        blocks += [f".{signature(k, v)}\n\n{inspect.getdoc(v)}" for k, v in methods]
    return "\n\n".join([f"## `{name}`", *(f"```text\n{block}\n```" for block in blocks)])


def render():
    members = {name: getattr(jaxfuse, name) for name in jaxfuse.__all__}
    members |= {f"flax.{name}": getattr(jaxfuse.flax, name) for name in jaxfuse.flax.__all__}
    ordered = sorted(members, key=lambda name: (name != "fuse", name[0].isupper(), name))
    head = "# Reference\n\nAll public names. `help(...)` on each adds examples and limits."
    return "\n\n".join([head, *(entry(name, members[name]) for name in ordered)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
