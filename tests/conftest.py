import gc
import os
from pathlib import Path

# Set JAX_PLATFORMS=cuda,cpu to run the tests that need a GPU.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Tests spend their time compiling tiny programs. This affects machine code only, not XLA's passes.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 "
    "--xla_backend_extra_options=xla_cpu_disable_tiled_emitter=1,xla_cpu_disable_new_fusion_emitters=1",
)

import jax
import numpy as np
import pytest
from outcomes import Recorder

import jaxfuse
from jaxfuse._jax import dispatch

jax.config.update("jax_num_cpu_devices", 8)
# Tracing makes many objects, and each full collection walks all of JAX's caches.
gc.set_threshold(100_000)
# Tests try many calls that fail, and filtering a traceback asks the disk about each frame.
jax.config.update("jax_traceback_filtering", "off")


def pytest_addoption(parser):
    parser.addoption("--outcomes", type=Path, help="a folder in which to record which tests ran")
    parser.addoption("--public-jit", action="store_true", help="runs on the fallback dispatcher")
    parser.addoption("--slow", action="store_true", help="runs the tests marked slow too")


def pytest_configure(config):
    if folder := config.getoption("outcomes"):
        config.pluginmanager.register(Recorder(folder))
    if config.getoption("public_jit"):
        dispatch.implementation = lambda: dispatch.PublicJit


def pytest_itemcollected(item):
    if "h100s" in item.fixturenames:
        item.extra_keyword_matches.add("offline")  # For `pytest -k offline`.


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("slow"):
        pytest.skip("needs --slow")


@pytest.fixture
def private_dispatcher(request):
    """For a test of what only `jit`'s own dispatcher can give."""
    if request.config.getoption("public_jit"):
        pytest.skip("needs JAX's private dispatcher")


@pytest.fixture
def mesh():
    """Four CPU devices along the axis "d"."""
    return jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]), ("d",))


@pytest.fixture
def h100s():
    """Makes a mesh of `count` compile-only H100s along the axis "d"."""

    def make(count=1):
        try:
            return jax.sharding.Mesh(np.array(jaxfuse.offline_devices("h100", count)), ("d",))
        except jaxfuse.JaxfuseError:
            pytest.skip("needs JAX's CUDA compiler: install the extra 'offline'")

    return make
