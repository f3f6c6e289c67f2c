import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import assert_same, normal

import jaxfuse

TX = optax.sgd(0.1, momentum=0.9)


def step(model, state, x):
    loss, grads = eqx.filter_value_and_grad(lambda m: (jax.vmap(m)(x) ** 2).mean())(model)
    updates, state = TX.update(grads, state)
    return eqx.apply_updates(model, updates), state, loss


def arguments():
    model = eqx.nn.MLP(8, 4, 128, 2, activation=jax.nn.gelu, key=jax.random.key(0))
    return model, TX.init(eqx.filter(model, eqx.is_array)), normal(512, 8)


def test_donates_fits_and_explains_a_model_that_holds_functions():
    expected, args = eqx.filter_jit(step)(*arguments()), arguments()
    usual = jaxfuse.filter_fuse(step, donate=True).explain(*args).to_dict()["jit"]["peak_bytes"]
    fused = jaxfuse.filter_fuse(donate=True, memory_limit=usual // 2, strict=True)(step)
    report = fused.explain(*args)
    assert report.to_dict()["fuse"]["peak_bytes"] <= usual // 2 and "donated model" in str(report)
    assert fused.eval_shape(*args)[0].activation is jax.nn.gelu
    result = fused(*args)
    assert args[0].layers[0].weight.is_deleted() and not args[2].is_deleted()
    assert result[0].activation is jax.nn.gelu
    assert_same(*(eqx.filter(each, eqx.is_array) for each in (result, expected)))


def test_a_static_leaf_compiles_once_for_each_value_and_type():
    seen = []
    fused = jaxfuse.filter_fuse(lambda x, *, by: (seen.append(by), x * by, "done")[1:])
    results = [fused(jnp.arange(2), by=by) for by in (1, 1, 1.0, 2)]
    assert list(map(repr, seen)) == ["1", "1.0", "2"]
    assert [(x.dtype.kind, word) for x, word in results[1:3]] == [("i", "done"), ("f", "done")]


def test_composes_and_pickles():
    fused = pickle.loads(pickle.dumps(jaxfuse.filter_fuse(step, passes=())))
    assert_same(eqx.filter_jit(fused)(*arguments())[2], step(*arguments())[2])


def test_errors_name_the_leaf_and_the_way_out():
    with pytest.raises(TypeError, match=r"args\[1\]\['tags'\].*hashed"):
        jaxfuse.filter_fuse(lambda x, options: x)(jnp.ones(2), {"tags": {1}})
    with pytest.raises(TypeError, match="filter_fuse"):
        jaxfuse.fuse(step)(*arguments())


def test_a_shape_may_be_returned():
    assert jaxfuse.filter_fuse(lambda x: jax.eval_shape(jnp.sin, x))(jnp.ones(3)).shape == (3,)


def test_what_it_compiles_takes_and_returns_static_leaves():
    args = arguments()
    compiled = jaxfuse.filter_fuse(step).lower(*args).compile()
    assert compiled(*args)[0].activation is jax.nn.gelu and compiled.memory_analysis()
    assert_same(compiled(*args)[2], step(*args)[2])


@pytest.mark.parametrize("donate", [False, "all"])
def test_it_is_a_pytree_of_the_arrays_that_the_function_holds(donate):
    model, x = arguments()[0], normal(8)
    fused = jaxfuse.filter_fuse(model, donate=donate)
    doubled = jax.tree.map(lambda w: 2 * w, fused)
    expected = jax.tree.map(lambda w: 2 * w if eqx.is_array(w) else w, model)(x)
    assert_same((fused(x + 0), doubled(x + 0)), (model(x), expected))
    grads = (eqx.filter_grad(lambda f: f(x).sum())(each) for each in (fused, model))
    assert_same(*map(jax.tree.leaves, grads))
    assert jax.jit(lambda f, x: f(x))(jaxfuse.filter_fuse(jnp.negative), 1.0) == -1
