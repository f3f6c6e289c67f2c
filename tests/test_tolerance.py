import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal, updated_state

from jaxfuse.tolerance import first_difference, jitter


@pytest.mark.parametrize("scale", [1e-30, 1e-6, 1, 1e30])
def test_each_leaf_is_held_to_its_own_scale(scale):
    x, large = normal(4) * scale, normal(4) * 1e3
    assert first_difference([large, x * (1 + 1e-6)], [large, x]) is None
    for wrong in (x * 1.001, x * 0):
        assert "result[1] is off" in first_difference([large, wrong], [large, x])


def test_types_and_structure_must_match():
    x = normal(4)
    for wrong in (x.astype(jnp.bfloat16), x[:3], [x]):
        assert first_difference(wrong, x)


def test_only_subnormals_may_stand_for_zero():
    assert first_difference(np.float32(0), np.float32(1e-39)) is None
    assert first_difference(np.float32(1e-37), np.float32(0))
    assert first_difference(np.float16(0), np.float16(1e-5))


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_a_nan_or_inf_vanishes_only_if_allowed_and_never_appears(special):
    x = normal(4)
    marked = x.at[0].set(special)
    assert first_difference(marked, marked) is None
    assert first_difference(x, marked) and first_difference(marked, x)
    assert first_difference(x, marked, may_vanish=True) is None
    assert first_difference(marked, x, may_vanish=True)
    assert first_difference(2 * x, marked, may_vanish=True)


@pytest.mark.parametrize("other", [np.nan, -np.inf])
def test_an_inf_keeps_its_kind(other):
    assert first_difference(np.float32(other), np.float32(np.inf), may_vanish=True)


def test_an_update_is_held_to_the_scale_of_its_change():
    w, update = normal(64), 1e-5 * normal(64, seed=1)
    expected, before = ({"w": w + update}, 1.0), ({"w": w}, None)
    rounded = {"w": np.nextafter(w + update, np.float32(9))}, 1.0
    assert first_difference(rounded, expected, before=before) is None
    for wrong in (w, w + 1.1 * update):
        assert first_difference(({"w": wrong}, 1.0), expected) is None
        difference = first_difference(({"w": wrong}, 1.0), expected, rounded, before=before)
        assert "in a change of" in difference


def test_state_that_starts_at_inf_is_held_to_its_new_scale():
    before, best = np.float32(np.inf), np.float32(0.25)
    assert first_difference(best * np.float32(1.00001), best, before=before) is None
    assert first_difference(best * np.float32(1.001), best, before=before)


def test_the_state_is_found_among_the_results():
    step = jax.jit(lambda x, state: (x.sum(), {"w": state["w"] - x.mean(0)}))
    loss, state = updated_state(step, normal(2, 4), {"w": normal(4)})
    assert loss is None and (state["w"] == normal(4)).all()


def test_noise_widens_the_bound_unless_it_is_infinite():
    x = normal(4)
    assert first_difference(x + 1e-3, x, jittered=x - 1e-3) is None
    assert first_difference(x + 1e-3, x, jittered=x.at[0].set(jnp.inf))


def test_jitter_moves_last_bits_both_ways_and_keeps_types():
    tree = normal(64), np.asarray(normal(64, dtype=jnp.bfloat16)), jnp.asarray(2.0), jnp.arange(3)
    moved = jitter(tree)
    assert first_difference(moved, tree) is None
    assert {*np.sign(moved[0] / tree[0] - 1).tolist()} == {-1, 1}
