"""One verdict for the processes of a job, which must all compile the same program.

A collective would hang if only some of them compiled. So they meet in the store of
`jax.distributed`, wait for a limited time, and take the first verdict that any of them writes.
"""

import contextlib
import hashlib
import json
import time
from collections.abc import Collection
from typing import Any

import jax

from jaxfuse import _jax

PATIENCE_SECONDS = 30


class NoAnswer(Exception):
    """A process gave no verdict in time. The message says which."""


def agreed(question: str, processes: Collection[int], own_fault: str | None) -> str | None:
    """The first fault that any of `processes` found. One that comes late gets the same answer."""
    store = _jax.distributed_store()
    if store is None:
        raise NoAnswer("the processes can't compare their GPUs without jax.distributed")
    digest = hashlib.sha256(f"{question} {sorted(processes)}".encode()).hexdigest()[:16]
    folder = f"jaxfuse/{digest}"
    _write_once(store, f"{folder}/{jax.process_index()}", own_fault)
    _write_once(store, f"{folder}/verdict", _poll(store, folder, processes))
    verdict = _read(store, f"{folder}/verdict", PATIENCE_SECONDS)
    if "absent" in verdict:
        raise NoAnswer(
            f"process {verdict['absent']} did not compile this step within "
            f"{PATIENCE_SECONDS} s of another, so whether its GPUs run kernels is not known"
        )
    return verdict.get("fault")


def _poll(store: Any, folder: str, processes: Collection[int]) -> dict[str, Any]:
    deadline = time.monotonic() + PATIENCE_SECONDS
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        return json.loads(store.key_value_try_get(f"{folder}/verdict"))
    for process in sorted(processes):
        try:
            fault = _read(store, f"{folder}/{process}", deadline - time.monotonic())
        except jax.errors.JaxRuntimeError:
            return {"absent": process}
        if fault:
            return {"fault": f"in process {process}, {fault}"}
    return {}


def _write_once(store: Any, key: str, value: Any) -> None:
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # It is there already.
        store.key_value_set(key, json.dumps(value))


def _read(store: Any, key: str, seconds: float) -> Any:
    return json.loads(store.blocking_key_value_get(key, int(1000 * max(seconds, 1))))
