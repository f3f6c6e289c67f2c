"""The default kernels against XLA's own fusion, compiled for H100s, in many spellings of a step.

Under an outer `jit`, `fuse` takes the default devices to be its own. Here they are CPUs, so
`AsOnH100s` tells the pass what it would learn on a machine with those GPUs.
"""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import P, lax

import jaxfuse
from benchmarks import workloads
from benchmarks.measure import MIB, compared, figures, h100s
from jaxfuse.ir import walk


@dataclasses.dataclass(frozen=True)
class AsOnH100s:
    count: int

    def run(self, jaxpr, context):
        if context.nested:
            devices = tuple(jaxfuse.offline_devices("h100", self.count))
            context = dataclasses.replace(context, platform="gpu", devices=devices)
        return jaxfuse.FuseElementwise().run(jaxpr, context)


def looped(step):
    return lambda state, batch: lax.fori_loop(0, 4, lambda _, state: step(state, batch), state)


def outer(step):
    return jax.jit(lambda state, batch: step(state, batch), donate_argnums=0)


# Each builds the whole program, from `jax.jit` or `fuse` and a step.
NESTINGS = {
    "outermost": lambda wrap, step: wrap(step, donate_argnums=0),
    "not donated": lambda wrap, step: wrap(step),
    "under jit": lambda wrap, step: outer(wrap(step)),
    "under scan": lambda wrap, step: outer(looped(wrap(step))),
    "around scan": lambda wrap, step: wrap(looped(step), donate_argnums=0),
    "around scan, under jit": lambda wrap, step: outer(wrap(looped(step))),
}


def compare(nesting, step, *args):
    """The figures under `jit` and with the default kernels, or `None` if there are no kernels."""
    count = jax.tree.leaves(args)[0].sharding.num_devices
    fuse = partial(jaxfuse.fuse, passes=[AsOnH100s(count)], strict=True)
    baseline, ours = (NESTINGS[nesting](wrap, step) for wrap in (jax.jit, fuse))
    names = {eqn.primitive.name for eqn, _ in walk(ours.trace(*args).jaxpr)}
    if "elementwise_kernel" not in names:
        return None
    return figures(baseline, *args), figures(ours, *args)


def results(builders):
    """For each step, the worst of its nestings. One without kernels is `jit`'s own program."""
    for name, build in builders.items():
        workload = build()
        pairs = list(filter(None, (compare(nesting, *workload) for nesting in NESTINGS)))
        if not pairs:
            yield compared(f"{name}: kernels", 0, 0, "<= 0")
            continue
        launches = [(before.launches, after.launches) for before, after in pairs]
        peaks = [(before.peak_bytes / MIB, after.peak_bytes / MIB) for before, after in pairs]
        worst = partial(max, key=lambda pair: pair[1] / pair[0])
        yield compared(f"{name}: launches", *worst(launches), "<= 1x")
        yield compared(f"{name}: peak MiB", *worst(peaks), "<= 1.02x")


def on_one_gpu(workload):
    step, *args = workload
    return step, *workloads.place(jax.eval_shape(lambda: args), h100s())


def update(tx, shape=(128, 128), leaves=16, gpus=1, spec=P()):
    """An optimizer alone. The batch is the gradients."""
    params = [jax.ShapeDtypeStruct(shape, jnp.float32)] * leaves
    place = lambda a: workloads.place(a, h100s(gpus), spec if a.ndim else P())
    args = (params, jax.eval_shape(tx.init, params)), params
    return partial(workloads.apply, tx), *jax.tree.map(place, args)


def nnx_small():
    from flax import nnx

    step, model, optimizer, x = workloads.nnx_small()
    structure, state = nnx.split((model, optimizer))

    def pure(state, x):
        objects = nnx.merge(structure, state)
        step(*objects, x)
        return nnx.state(objects)

    return on_one_gpu((pure, state, x))


def placed(build):
    return lambda: on_one_gpu(build())


_ON_ONE_GPU = """dense gpt gpt2 layerdrop long_context loss_scaled multisteps scanned unrolled
    update_only"""
WORKLOADS = {name: placed(getattr(workloads, name)) for name in _ON_ONE_GPU.split()} | {
    "nnx_small": nnx_small,
    "fsdp": lambda: workloads.fsdp(h100s(8)),
    "accumulate": lambda: workloads.accumulate(h100s(8), abstract=True),
    "many_psums": lambda: workloads.many_psums(h100s(8), abstract=True),
}

_ADAMW = optax.adamw(optax.cosine_decay_schedule(1e-3, 100))
_OPTIMIZERS = {
    **{
        name: getattr(optax, name)(1e-3)
        for name in ("sgd", "adam", "adagrad", "adafactor", "lamb", "lion", "radam", "rmsprop")
    },
    "clipped adamw": optax.chain(optax.clip_by_global_norm(1.0), _ADAMW),
    "adamw and ema": optax.chain(_ADAMW, optax.ema(0.9)),
    "adamw if finite": optax.apply_if_finite(_ADAMW, 3),
    "accumulated adamw": optax.MultiSteps(_ADAMW, 4),
}
UPDATES = {name: partial(update, tx) for name, tx in _OPTIMIZERS.items()} | {
    "tiny adamw": partial(update, _ADAMW, (8,), 8),
    "sharded adamw": partial(update, _ADAMW, gpus=4, spec=P("d")),
    "replicated adamw": partial(update, _ADAMW, gpus=4),
}
