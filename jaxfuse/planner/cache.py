"""Plans on disk, beside JAX's persistent compilation cache. It is a cache, and not a format.

The key covers the traced program, the devices, the options, and the versions of JAX and jaxfuse. Each
action proves again that it is legal, so no entry can change a result. `explain` searches anew, to say
what was declined.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import re
import uuid
from pathlib import Path
from typing import Any

import jax
import jaxlib
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxfuse import _jax
from jaxfuse._jax.meeting import answers
from jaxfuse.context import Context, target_of
from jaxfuse.ir import bodies
from jaxfuse.ir.limits import out_of_reach
from jaxfuse.planner.plan import Plan

_ADDRESS = re.compile(r"0x[0-9a-f]+")
# A process that is later than this takes what the others have settled on.
_PATIENCE_SECONDS = 30


@dataclasses.dataclass(frozen=True)
class Entry:
    """A plan, and if it was fitted, its compiled peak."""

    plan: Plan
    peak: int | None = None


class PlanCache:
    """The entry of one program, for its devices and these `options`, which have a stable `repr`."""

    def __init__(self, jaxpr: ClosedJaxpr, context: Context, *options: Any) -> None:
        self._jaxpr, self._context, self._options = jaxpr, context, options
        self._folder = _jax.compilation_cache_folder()
        self._is_on = self._folder is not None and not out_of_reach(jaxpr)

    def read(self) -> Entry | None:
        """All processes get the same, whichever of them has it on its disk."""
        text = None
        if self._is_on:
            with contextlib.suppress(OSError, ValueError):
                text = self._path.read_text(encoding="utf-8")
        processes = {each.process_index for each in self._context.devices or ()}
        if len(processes) > 1 and not out_of_reach(self._jaxpr):
            seconds = _PATIENCE_SECONDS if self._is_on else 0
            said = (
                answers(f"plan {self._key}", processes, self._parsed(text) and text, seconds) or {}
            )
            text = next(filter(None, said.values()), None)
        return self._parsed(text)

    def write(self, entry: Entry) -> None:
        """A reader sees a whole entry or none. One that can't be written is only searched for again."""
        if not self._is_on:
            return
        text = json.dumps({"key": self._key, "plan": entry.plan.to_json(), "peak": entry.peak})
        draft = self._path.with_suffix(f".{uuid.uuid4().hex}")
        with contextlib.suppress(OSError):
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps([_digest(text), text]), encoding="utf-8")
            draft.replace(self._path)

    def _parsed(self, stored: str | None) -> Entry | None:
        with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError):
            checksum, text = json.loads(stored or "")
            if checksum == _digest(text) and (data := json.loads(text))["key"] == self._key:
                return Entry(Plan.from_json(data["plan"]), data["peak"])
        return None

    @property
    def _path(self) -> Any:
        return self._folder / "jaxfuse" / f"{self._key}.json"

    @functools.cached_property
    def _key(self) -> str:
        context, devices = self._context, self._context.devices or ()
        machine = (
            [(each.id, each.device_kind) for each in devices],
            [each.client.platform_version for each in devices[:1]],
            target_of(context),
            os.environ.get("XLA_FLAGS"),
        )
        call = context.in_shardings, context.donated, context.aliases, context.compiler_options
        versions = jax.__version__, jaxlib.__version__, _own_version()
        return _digest(
            repr((_fingerprint(self._jaxpr, {}), call, self._options, machine, versions))
        )


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@functools.cache
def _own_version() -> str:
    """Of the source itself, which changes more often than its number."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _fingerprint(closed: ClosedJaxpr, known: dict[Jaxpr, str]) -> str:
    """The same in each process. It leaves out the user's lines, and the values of arrays."""
    if (jaxpr := closed.jaxpr) not in known:
        numbers = {var: at for at, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}
        named = lambda atoms: [str(x) if isinstance(x, Literal) else numbers[x] for x in atoms]
        lines: list[Any] = [[var.aval for var in numbers]]
        for eqn in jaxpr.eqns:
            params = {name: each for name, each in sorted(eqn.params.items()) if _is_plain(each)}
            inner = [_fingerprint(body, known) for body in bodies(eqn)]
            results = [var.aval for var in eqn.outvars]
            lines.append((eqn.primitive, named(eqn.invars), results, params, inner))
            numbers.update({var: len(numbers) + at for at, var in enumerate(eqn.outvars)})
        known[jaxpr] = _digest(_ADDRESS.sub("", repr([lines, named(jaxpr.outvars)])))
    return known[jaxpr]


def _is_plain(param: Any) -> bool:
    """Whether its `repr` is short, and has no order that depends on the process."""
    if isinstance(param, tuple):
        return all(map(_is_plain, param))
    return not isinstance(param, Jaxpr | ClosedJaxpr | set | frozenset) and not callable(param)
