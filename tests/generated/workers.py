"""Runs cases in processes of their own, so that one that hangs or crashes is only a failure."""

import gc
import multiprocessing
import multiprocessing.connection
import os
import time
import traceback
import warnings
from typing import NamedTuple

import jax

from generated.built_steps import Building, check_built_step
from generated.checking import Rejected, check
from generated.donation import Donating, check_donation
from generated.families import case_at
from generated.held_arrays import Holding, check_held_arrays
from generated.meshes import DEVICES
from generated.sums import Summing, check_sum

TIME_LIMIT_SECONDS = 90
# JAX's caches grow with each program.
_CASES_PER_PROCESS = 5000
_XLA_FLAGS = (
    "--xla_backend_optimization_level=0",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds=5",
    "--xla_cpu_collective_call_terminate_timeout_seconds=6",
)


class Outcome(NamedTuple):
    number: int
    tags: set
    seconds: float
    error: str = ""


def check_case(case, in_reference=lambda running: None):
    """Checks a case in this process, and returns its tags."""
    if isinstance(case, Donating):
        check_donation(case)
        return {"checked", "compiled", "donation", *["on a mesh"] * bool(case.mesh)}
    if isinstance(case, Summing):
        acted, where = check_sum(case), ["on a mesh"] * (case.split != "tiles")
        return {"checked", "compiled", *acted, *where} if acted else {"unchanged"}
    if isinstance(case, Building):
        return {"checked", "compiled", "make_train_step"} if check_built_step(case) else {"refused"}
    if isinstance(case, Holding):
        return {"checked", "compiled", "held arrays"} if check_held_arrays(case) else {"skipped"}
    return check(case, in_reference)


def _serve(connection, in_reference, seed, families):
    os.environ["XLA_FLAGS"] = " ".join(_XLA_FLAGS)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    warnings.simplefilter("error")
    # The oldest Flax uses names that JAX has deprecated.
    warnings.filterwarnings("ignore", category=DeprecationWarning, module="flax")
    gc.set_threshold(100_000, 50, 1000)

    def mark(running):
        in_reference.value = running

    while True:
        number = connection.recv()
        start, error = time.process_time(), ""
        try:
            tags = check_case(case_at(seed, number, families)[1], mark)
        except Rejected as rejection:
            tags, error = {"rejected by jit"}, str(rejection)
        except Exception as failure:
            tags, error = {"failed"}, "".join(traceback.format_exception_only(failure))
        connection.send(Outcome(number, tags, time.process_time() - start, error))


class _Worker:
    def __init__(self, seed, families):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["jax"])
        self.connection, theirs = context.Pipe()
        self.in_reference, self.served = context.RawValue("b", False), 0
        arguments = theirs, self.in_reference, seed, families
        self.process = context.Process(target=_serve, args=arguments, daemon=True)
        self.process.start()
        theirs.close()

    def begin(self, number):
        self.number, self.start, self.served = number, time.monotonic(), self.served + 1
        self.connection.send(number)

    def outcome(self):
        """`None` while the case runs."""
        seconds = time.monotonic() - self.start
        try:
            if self.connection.poll():
                return self.connection.recv()
            if seconds < TIME_LIMIT_SECONDS:
                return None
            error = f"no result in {TIME_LIMIT_SECONDS} s"
        except (EOFError, ConnectionError):
            error = "the process died: a deadlock or a crash"
        self.stop()
        tag = "rejected by jit" if self.in_reference.value else "failed"
        return Outcome(self.number, {tag}, seconds, error)

    def stop(self):
        self.process.kill()
        self.process.join()
        self.connection.close()


def outcomes(numbers, seed, families=(), jobs=1):
    """Yields the outcome of each numbered case, as it ends."""
    numbers, busy = iter(numbers), []

    def begin_next(worker=None):
        number = next(numbers, None)
        if worker and (number is None or worker.served == _CASES_PER_PROCESS):
            worker.stop()
        if number is not None:
            if not worker or worker.connection.closed:
                worker = _Worker(seed, families)
            worker.begin(number)
            busy.append(worker)

    try:
        for _ in range(jobs):
            begin_next()
        while busy:
            multiprocessing.connection.wait([worker.connection for worker in busy], timeout=1)
            for worker in list(busy):
                if outcome := worker.outcome():
                    busy.remove(worker)
                    begin_next(worker)
                    yield outcome
    finally:
        for worker in busy:
            worker.stop()
