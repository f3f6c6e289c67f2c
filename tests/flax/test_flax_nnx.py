import gc
import inspect
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same, import_nnx, normal
from jax.sharding import NamedSharding

from jaxfuse import MemoryLimitError
from jaxfuse.flax import train_step

nnx = import_nnx()
X = normal(8, 4)
TX = optax.sgd(0.1, momentum=0.9)
fused = train_step(strict=True)


def linear():
    return nnx.Linear(4, 4, kernel_init=lambda _, shape, dtype: normal(*shape), rngs=nnx.Rngs(0))


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = self.tied = linear()
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.tied(self.dropout(self.norm(self.first(x))))


def training():
    model = Net()
    metrics = nnx.MultiMetric(loss=nnx.metrics.Average())
    return model, nnx.Optimizer(model, TX, wrt=nnx.Param), metrics


def train(model, optimizer, metrics, x):
    loss, grads = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
    optimizer.update(model, grads)
    metrics.update(values=loss)
    return loss


def arrays(objects):
    return jax.tree.leaves(nnx.state(objects))


@pytest.mark.parametrize("donate", [False, True])
def test_trains_as_nnx_jit_does(donate):
    def run(step):
        model, _, metrics = objects = training()
        kernel, losses = model.first.kernel, []
        for change in (model.train, model.train, model.eval, metrics.reset, model.train):
            change()
            losses.append(step(*objects, x=X))
        assert model.first is model.tied and model.first.kernel is kernel
        return losses, arrays(objects)

    ours = train_step(train, donate=donate, strict=True)
    assert_same(run(ours), run(nnx.jit(train)), before=(None, arrays(training())))


def test_under_cached_partial():
    def run(step):
        objects = training()
        cached = nnx.cached_partial(step, *objects)
        return [cached(X) for _ in range(3)], arrays(objects)

    assert_same(run(fused(train)), run(nnx.jit(train)), before=(None, arrays(training())))


class Scale(nnx.Module):
    def __init__(self, value=2.0):
        self.w = nnx.Param(jnp.float32(value), gain=1)


class Doubled(Scale):
    factor = 2


class Bag(nnx.Module):
    def __init__(self):
        self.one, self.many = Scale(), nnx.List([Scale(3)])
        self.plain = nnx.data({"parts": [Scale(4)]})
        self.flag, self.sizes = 1, [1, {"n": 2}]

    def parts(self):
        return [self.one, *self.many, *self.plain["parts"]]


def total(bag):
    for part in bag.parts():
        part.w[...] += 1
    weighted = [part.w[...] * part.w.gain * getattr(part, "factor", 1) for part in bag.parts()]
    return sum(weighted) * bag.flag * bag.sizes[0] * bag.sizes[1]["n"] + getattr(bag, "extra", 0)


CHANGES = {
    "value": lambda bag: bag.one.w.set_value(jnp.float32(9)),
    "attribute": lambda bag: setattr(bag, "flag", 5),
    "new attribute": lambda bag: setattr(bag, "extra", 5),
    "bare array": lambda bag: setattr(bag, "extra", nnx.data(jnp.float32(5))),
    "new variable": lambda bag: setattr(bag, "extra", nnx.Param(jnp.float32(5))),
    "equal variable": lambda bag: setattr(bag.one, "w", bag.one.w.copy()),
    "module": lambda bag: setattr(bag, "one", Scale(7)),
    "sharing": lambda bag: setattr(bag, "one", bag.many[0]),
    "append": lambda bag: bag.many.append(Scale(7)),
    "pop": lambda bag: bag.many.pop(),
    "plain list": lambda bag: bag.plain["parts"].append(Scale(7)),
    "plain dict": lambda bag: bag.plain.update(parts=[]),
    "metadata": lambda bag: bag.one.w.set_metadata(gain=3),
    "all metadata": lambda bag: bag.one.w.set_metadata({"gain": 3}),
}
BETWEEN_CALLS = CHANGES | {
    "static list": lambda bag: bag.sizes.__setitem__(0, 3),
    "static dict": lambda bag: bag.sizes[1].update(n=3),
    "class": lambda bag: object.__setattr__(bag.one, "__class__", Doubled),
}
fused_total = fused(total)


@pytest.mark.parametrize("change", BETWEEN_CALLS.values(), ids=BETWEEN_CALLS)
def test_sees_a_change_between_calls(change):
    def run(step):
        bag = Bag()
        before = [step(bag), step(bag)]
        change(bag)
        return before, step(bag), step(bag), arrays(bag)

    assert_same(run(fused_total), run(total))


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_keeps_a_change_inside_the_step(change):
    def run(wrap, step):
        bag = Bag()
        step(bag)
        wrap(lambda bag: [change(bag), None][1])(bag)
        return step(bag), arrays(bag)

    assert_same(run(fused, fused_total), run(lambda f: f, total))


def test_objects_in_containers_and_results_keep_their_identity():
    @fused
    def step(parts, *, again):
        parts["bag"].one.w[...] += 1
        again.w[...] *= 2
        return again, Scale(parts["x"])

    bag = Bag()
    for expected in (6, 14):
        same, new = step({"bag": bag, "x": 5.0}, again=bag.one)
        assert same is bag.one and same.w[...] == expected and new.w[...] == 5


@pytest.mark.parametrize("donate", [False, True])
def test_returned_gradients_leave_the_model_whole(donate):
    model = linear()
    before = jax.tree.map(jnp.copy, arrays(model))
    gradient = nnx.grad(lambda model: (model(X) ** 2).sum())
    assert_same(train_step(gradient, donate=donate, strict=True)(model), nnx.jit(gradient)(model))
    assert_same(arrays(model), before)


@pytest.mark.parametrize(
    "options", [{}, {"donate": True}, {"donate_argnums": 0}, {"donate_argnames": "bag"}]
)
@pytest.mark.parametrize("graph", [True, False])
def test_donates_only_when_asked(options, graph):
    def step(bag, other):
        bag.one.w[...] += bag.many[0].w[...] + other.w[...]

    bag, other = Bag(), Scale()
    snapshot, read = nnx.clone(bag), other.w.get_raw_value()
    train_step(step, graph=graph, strict=True, **options)(bag, other)
    assert snapshot.one.w[...].is_deleted() == bool(options)
    assert (bag.one.w[...], bag.many[0].w[...], other.w[...]) == (7, 3, 2)
    assert (other.w.get_raw_value() is read) == ("donate" not in options)


def test_a_snapshot_and_a_key_outlive_a_step():
    model, _, _ = objects = training()
    rngs = nnx.Rngs(key := jax.random.key(1))
    best, then = nnx.state(nnx.clone(model)), jax.tree.map(jnp.copy, arrays(model))
    fused(lambda rngs, *objects: train(*objects, rngs.normal((8, 4))))(rngs, *objects)
    nnx.update(model, best)
    assert_same(arrays(model), then)
    assert not key.is_deleted()


def test_a_model_outlives_a_step_that_raises():
    def refuse(_):
        raise FloatingPointError("the loss is not finite")

    bag = Bag()
    with pytest.raises(Exception, match="not finite"):
        fused(lambda bag: jax.pure_callback(refuse, loss := total(bag), loss))(bag)
    assert_same(arrays(bag), arrays(Bag()))


def test_explain_and_the_advice_say_what_donating_would_save():
    def step(layers, frozen):
        for layer in layers:
            layer.kernel[...] = layers[0].kernel @ layer.kernel @ frozen.kernel

    arguments = nnx.List([linear(), linear()]), linear()
    with pytest.raises(MemoryLimitError, match="donate=True lowers the floor by 128 bytes"):
        train_step(step, memory_limit=1, passes=())(*arguments)
    report = fused(step).explain(*arguments)
    assert "donate=True would save up to 128 bytes: results would take buffers of layers" in str(
        report
    )


@pytest.mark.parametrize("mode", [{"graph": True}, {"graph": False}, {"graph_updates": False}])
def test_modes(mode):
    def step(bag):
        bag.flag = 5
        return total(bag), Scale(bag.one.w[...])

    def run(wrapped):
        result, new = wrapped(bag := Bag())
        return result, arrays((bag, new)), bag.flag

    known = mode.keys() <= inspect.signature(nnx.jit).parameters.keys()
    expected = nnx.jit(step, **(mode if known else {"graph": False}))
    ours = train_step(step, strict=True, **mode)
    assert_same(run(ours), run(expected))
    assert not [name for name in vars(expected) if name[0] != "_" and not hasattr(ours, name)]
    assert ours.fun is step


@pytest.mark.parametrize("prefix", ["leaves", "variables", "graph"])
def test_shardings_in_the_shape_of_the_model(mesh, prefix):
    rows, everywhere = NamedSharding(mesh, jax.P("d")), NamedSharding(mesh, jax.P())
    model, mode = nnx.Sequential(linear()), {"graph": prefix == "graph", "graph_updates": False}
    if prefix == "leaves":
        stated = jax.tree.map(lambda leaf: rows if leaf.ndim == 2 else everywhere, model)
    elif hasattr(nnx, "prefix"):
        filters = {nnx.PathContains("kernel"): rows, ...: everywhere}
        stated = nnx.prefix(model, filters, graph=mode["graph"])
    else:
        pytest.skip("this release of Flax has no nnx.prefix")

    def step(model, x):
        model.layers[0].kernel[...] *= 2
        return model(x)

    bias = model.layers[0].bias.get_raw_value()
    result = train_step(step, in_shardings=(stated, everywhere), strict=True, **mode)(model, X)
    built = train_step(lambda: nnx.Sequential(linear()), out_shardings=stated, **mode)()
    assert_same(result, step(nnx.Sequential(linear()), X))
    assert model.layers[0].bias.get_raw_value() is bias
    for layer in model.layers[0], built.layers[0]:
        assert layer.kernel[...].sharding.is_equivalent_to(rows, 2)
        assert layer.bias[...].is_fully_replicated


def test_flax_s_own_setting_chooses_the_mode():
    with nnx.graphlib.set_graph_mode(False):
        step = fused(lambda bag: setattr(bag, "flag", 5))
    step(bag := Bag())
    assert bag.flag == 1 and not step.graph
    with pytest.raises(ValueError, match="graph must be one of"):
        train_step(total, graph="tree")


def test_a_model_that_is_built_keeps_what_it_shares():
    build = fused(lambda x: {"model": (model := Net()), "first": model.first, "x": x})
    for built in build(X), build(X), build.lower(X).compile()(X), build.eval_shape(X):
        assert built["model"].first is built["model"].tied is built["first"]
    assert_same(arrays(build(X)["model"]), arrays(Net()))


def test_a_clone_that_is_passed_too_stays_whole():
    student = Bag()
    teacher = nnx.clone(student)
    step = train_step(lambda student, teacher: total(student) + teacher.one.w[...], donate=True)
    step(student, teacher), step(student, teacher)
    assert (student.one.w[...], teacher.one.w[...]) == (4, 2)


def test_failing_or_inspecting_changes_nothing():
    bag, step = Bag(), train_step(lambda bag, x: total(bag) + x @ x.T, donate=True, strict=True)
    with pytest.raises(AttributeError):
        step(bag, None)
    assert step.eval_shape(bag, X).shape == (8, 8)
    assert "donated bag" in str(step.explain(bag, X))
    assert step.trace(bag, X).jaxpr.eqns
    compiled = step.lower(bag, X).compile()
    assert_same(arrays(bag), arrays(Bag()))
    assert_same(compiled(bag, X), total(Bag()) + X @ X.T)
    assert bag.one.w[...] == 3


def test_under_another_transformation():
    bag, expected = Bag(), Bag()
    twice = nnx.jit(lambda bag: fused_total(bag) + fused_total(bag))
    assert_same(twice(bag), total(expected) + total(expected))
    assert_same(arrays(bag), arrays(expected))
    assert nnx.grad(fused(lambda scale: scale.w[...] ** 2))(Scale(3))["w"][...] == 6


@pytest.mark.parametrize("by_filter", [False, True])
def test_shardings_and_static_arguments(mesh, by_filter):
    rows, everywhere = NamedSharding(mesh, jax.P("d")), NamedSharding(mesh, jax.P())
    stated = nnx.StateSharding({nnx.PathContains("kernel"): rows, ...: everywhere})

    def step(rate, model, x):
        model.kernel[...] *= float(rate)
        return model(x)

    shardings = {"in_shardings": (stated if by_filter else rows, rows), "out_shardings": everywhere}
    model, expected = linear(), linear()
    sharded = train_step(step, static_argnames="rate", strict=True, **shardings)
    for _ in range(2):
        assert_same(result := sharded(2, model, X), step(2, expected, X))
    assert result.is_fully_replicated
    assert model.kernel[...].sharding.is_equivalent_to(rows, 2)
    assert model.bias[...].is_fully_replicated == by_filter


def test_equal_models_keep_their_own_static_lists():
    first, second, step = Bag(), Bag(), fused(lambda bag, x: x * bag.sizes[0])
    step(first, X), step(second, X)
    first.sizes[0] = 5
    assert_same(step(second, X[0]), X[0])


def test_variables_that_hold_refs():
    variable, step = nnx.Param(jnp.ones(2), ref=True), fused(lambda v: v.set_value(v[...] + 1))
    step(variable), step(variable)
    assert_same(variable[...], jnp.full(2, 3, jnp.float32))


def test_equal_models_share_a_trace():
    traces = []
    step = fused(lambda bag: traces.append(None) or total(bag))
    step(Bag()), gc.collect(), step(Bag())
    assert len(traces) == 1


@pytest.mark.parametrize("cyclic", [False, True])
def test_a_dropped_model_is_freed(cyclic):
    bag = Bag()
    if cyclic:
        bag.one.parent = bag
    fused_total(bag), fused_total(bag)
    references = weakref.ref(bag), weakref.ref(bag.one), weakref.ref(bag.one.w[...])
    del bag
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.usefixtures("private_dispatcher")
def test_a_repeated_call_does_not_walk_the_graph():
    bag, calls = Bag(), []
    bag.many.extend(Scale() for _ in range(20))
    fused_total(bag), fused_total(bag)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        fused_total(bag)
    finally:
        sys.setprofile(None)
    assert len(calls) <= 2 * len(arrays(bag)) + 60, calls


def test_a_bound_method_is_refused():
    with pytest.raises(ValueError, match="bound method"):
        train_step(Bag().parts)


def test_numpy_weights_that_are_only_read_move_to_the_device_once():
    model, weights = linear(), np.ones((4, 4), "float32")
    model.kernel.set_value(weights)
    step = fused(lambda model: model(X))
    first = step(model)
    weights[:] = 0
    assert isinstance(model.kernel.get_value(), jax.Array)
    assert_same(step(model), first)
