import jax
import jax.numpy as jnp
import pytest

import jaxfuse


def step(state, frozen, x):
    return {"w": state["w"] - (frozen * x).sum()}


def explained(sharding=None, **options):
    w = jax.ShapeDtypeStruct((1024,), jnp.float32, sharding=sharding)
    return jaxfuse.fuse(step, **options).explain({"w": w}, jnp.ones(8), jnp.ones(8))


def test_it_says_what_donating_would_save_on_each_device(mesh):
    assert "donate=True would save up to 4 KiB." in explained().to_dict()["highlights"]
    sharded = explained(jax.NamedSharding(mesh, jax.P("d")))
    assert "up to 1 KiB: results would take buffers of state" in str(sharded)


@pytest.mark.parametrize("options", [{"donate": True}, {"donate_argnums": 0}])
def test_it_is_silent_on_what_is_donated_already(options):
    assert "would save up to" not in str(explained(**options))
