"""What the release `dc05c97` pickled still opens, and works."""

import pickle
from pathlib import Path

import jax.numpy as jnp
import pytest
from helpers import assert_same, count, normal

import jaxfuse


@pytest.fixture(scope="module")
def stored():
    return pickle.loads((Path(__file__).parent / "stored" / "dc05c97.pickle").read_bytes())


def test_passes(stored):
    assert stored["passes"][6:] == [
        jaxfuse.SelectToCond("always"),
        jaxfuse.TileRows(4),
        jaxfuse.CoalesceCollectives(1024, "bfloat16"),
        jaxfuse.ChainUpdates("early"),
        jaxfuse.ReleaseBuffers("always"),
        jaxfuse.FuseElementwise("always", "triton", True, 3),
        jaxfuse.SafeWhere(),
    ]
    fun, args = lambda w, x: jnp.tanh(x @ w).sum(0), (normal(4, 64), normal(16, 4))
    for passes in stored["passes"], stored["tuned"]:
        assert_same(jaxfuse.fuse(fun, passes=passes, strict=True)(*args), fun(*args))
    assert count(jaxfuse.fuse(fun, passes=stored["passes"]), *args, name="scan")


@pytest.mark.parametrize("name", ["fused", "train_step"])
def test_functions(stored, name):
    assert_same(stored[name](jnp.ones(3), 2.0), jnp.ones(3) + 2.0)


def test_a_function_keeps_its_limit(stored):
    assert_same(stored["limited"](jnp.eye(2), jnp.eye(2)), jnp.eye(2))
    huge = jnp.ones((2**15, 1)), jnp.ones((1, 2**15))
    with pytest.raises(jaxfuse.MemoryLimitError):
        stored["limited"].lower(*huge)


def test_reports(stored):
    assert "peak memory" in str(stored["report"]) and "<- best" in str(stored["tuning"])
    assert stored["report"].to_dict()["jit"]["peak_bytes"] == 12
