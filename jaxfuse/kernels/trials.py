"""Admitting a kernel by a trial on each kind of device, with one verdict for all processes."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from jaxfuse.kernels.agreement import agreed

# It raises if the kernel doesn't work on a device. Equal ones run once, and have one `repr` in every process.
Trial = Callable[[jax.Device], None]
# For each trial and kind of device, what went wrong, or `None`.
_faults: dict[tuple[Any, ...], str | None] = {}


class Unusable(Exception):
    """A back end doesn't work on these devices. The message says why."""


def require(title: str, trial: Trial, devices: Sequence[jax.Device]) -> None:
    """Raises `Unusable`, in all the processes that own `devices` or in none of them.

    Raises:
        NoAnswer: If one of those processes didn't get here in time.
    """
    owners = frozenset(device.process_index for device in devices if can_run(device))
    is_own = lambda device: not can_run(device) or device.process_index == jax.process_index()
    own = [device for device in devices if is_own(device)] or jax.local_devices()
    kinds = {(device.device_kind, can_run(device)): device for device in own}
    fault = next(filter(None, (_fault(title, trial, device) for device in kinds.values())), None)
    if len(owners) > 1 and jax.process_index() in owners:
        all_kinds = sorted({device.device_kind for device in devices})
        fault = agreed(f"{title} {trial} on {all_kinds}", owners, fault)
    if fault:
        raise Unusable(fault)


def can_run(device: jax.Device) -> bool:
    return device.client.runtime_type != "compile_only_runtime"


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _fault(title: str, trial: Trial, device: jax.Device) -> str | None:
    key = title, trial, device.device_kind, can_run(device)
    if key not in _faults:
        # A new thread is outside the caller's trace, mesh and other settings.
        with ThreadPoolExecutor(1) as pool:
            error = pool.submit(trial, device).exception()
        failed = f"{title} failed a test kernel on {device.device_kind}"
        _faults[key] = None if error is None else f"{failed} ({first_line(error)})"
    return _faults[key]
