"""The processes of a job compare notes, since they must all compile the same program.

A collective would hang if only some of them compiled. So they meet in the store of
`jax.distributed`, wait for a limited time, and take the first record that any of them writes.
"""

import contextlib
import contextvars
import hashlib
import json
import math
import time
from collections.abc import Collection, Iterator
from typing import Any

import jax

from jaxfuse import _jax

_waits = contextvars.ContextVar("waits", default=True)


@contextlib.contextmanager
def waiting(waits: bool) -> Iterator[None]:
    """A process may trace or lower a step alone. It then goes by those that have answered already."""
    token = _waits.set(waits)
    try:
        yield
    finally:
        _waits.reset(token)


def answers(
    question: str, processes: Collection[int], own: Any, seconds: float
) -> dict[int, Any] | None:
    """What each process said in time. One that comes late gets the same. `None` without a store."""
    if (store := _jax.distributed_store()) is None:
        return None
    digest = hashlib.sha256(f"{question} {sorted(processes)}".encode()).hexdigest()[:16]
    folder = f"jaxfuse/{digest}"
    _write_once(store, f"{folder}/{jax.process_index()}", own)
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        return dict(json.loads(store.key_value_try_get(f"{folder}/record")))
    present = _poll(store, folder, processes, seconds if _waits.get() else 0)
    _write_once(store, f"{folder}/record", list(present))
    return dict(_read(store, f"{folder}/record", seconds))


def _poll(
    store: Any, folder: str, processes: Collection[int], seconds: float
) -> Iterator[tuple[int, Any]]:
    deadline = time.monotonic() + seconds
    for process in sorted(processes):
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            yield process, _read(store, f"{folder}/{process}", deadline - time.monotonic())


def _write_once(store: Any, key: str, value: Any) -> None:
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # It is there already.
        store.key_value_set(key, json.dumps(value))


def _read(store: Any, key: str, seconds: float) -> Any:
    if seconds <= 0:
        return json.loads(store.key_value_try_get(key))
    return json.loads(store.blocking_key_value_get(key, math.ceil(1000 * seconds)))
