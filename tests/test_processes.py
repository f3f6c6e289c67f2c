"""Two real processes, joined by `jax.distributed` and Gloo on loopback."""

import fcntl
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import pytest

import jaxfuse
from jaxfuse import _jax


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """What each process found. The workers of one run of pytest share that."""
    base = tmp_path_factory.getbasetemp()
    path = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "processes.json"
    with path.open("a+") as shared:
        fcntl.flock(shared, fcntl.LOCK_EX)
        if not path.stat().st_size:
            print(json.dumps(run_both()), file=shared, flush=True)
        return json.loads(path.read_text())


def run_both():
    """Their hash seeds differ."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def work(process):
        # A proxy would take the connection to the coordinator off this machine.
        env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        env |= {
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": "1",
            "PYTHONHASHSEED": str(process + 1),
            "PYTHONPATH": str(Path(jaxfuse.__file__).parents[1]),
        }
        worker = Path(__file__).with_name("process_worker.py")
        command = [sys.executable, worker, str(port), str(process)]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=180)
        assert done.returncode == 0, done.stderr
        return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(work, range(2)))


def test_training_matches_jit_with_no_collective_in_the_loop(results):
    for result in results:
        assert [(run["difference"], run["in_loops"]) for run in result["runs"]] == [(None, 0)] * 2


def test_the_lowered_text_is_the_same_under_different_hash_seeds(results):
    first, second = ([run["text"] for run in result["runs"]] for result in results)
    assert first == second


def test_a_limit_gives_both_one_program_that_fits_and_matches_jit(results):
    first, second = (result["limited"] for result in results)
    assert first == second and first["difference"] is None
    assert first["peaks"][0] > 2**20 >= first["peaks"][1]
    assert "nearest shapes" in first["nearby"]


def test_both_take_the_plan_that_one_has_cached(results):
    assert [result["cached in one"] for result in results] == [{"difference": None, "loops": 1}] * 2


def test_both_go_by_the_smallest_device(results):
    assert [result["allocator"] for result in results] == [8000, 8000]


def test_a_process_whose_compiler_fails_takes_no_other_program_alone(results):
    first, second = (result["one fails"] for result in results)
    assert first["raised"] is None and "in process 1" in second["raised"]
    assert first["failed"] == second["failed"] == ["defaults"]


def test_lowering_waits_for_no_other_process_and_the_late_one_follows_it(results):
    assert [result["alone"] for result in results] == ["1008 MiB"] * 2


def test_a_trial_on_gpus_shares_no_autotuning(h100s):
    x = jax.ShapeDtypeStruct((64, 64), "float32", sharding=jax.NamedSharding(h100s(), jax.P()))
    lowered = jax.jit(lambda x: x @ x).lower(x)
    with mock.patch.object(lowered, "compile", wraps=lowered.compile) as compile_:
        _jax.compile_alone(lowered, "gpu")
    compile_.assert_called_with({"xla_gpu_autotune_level": 0, "xla_gpu_shard_autotuning": False})


def test_tune_gives_both_the_same_passes(results):
    assert results[0]["tuned"] == results[1]["tuned"]
    assert not results[0]["errors"]


def test_both_get_kernels_or_neither_does(results):
    first, second = (result["kernels"] for result in results)
    assert first["sound"] is second["sound"] is None
    assert first["broken"] == second["broken"] and "in process 1" in first["broken"]


def test_a_process_that_compiles_alone_goes_on_and_the_late_one_follows_it(results):
    first, second = (result["kernels"] for result in results)
    assert first["late"] == second["late"] and "process 1 did not compile" in first["late"]


def test_a_step_on_local_devices_depends_on_no_other_process(results):
    assert [result["kernels"]["local"] is None for result in results] == [True, False]
