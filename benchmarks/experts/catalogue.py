"""Every workload with its versions, as shapes on some devices. The first version is the plain one."""

from functools import partial

import flax.linen as nn
import jax
import numpy as np

from benchmarks import workloads as w
from benchmarks.experts import by_hand, llm, llm_by_hand, patterns


def _mesh(devices):
    return jax.sharding.Mesh(np.array(devices), ("d",))


def _abstract(build, **options):
    """A builder that returns shapes, placed on the first device."""

    def on(devices):
        step, *args = build(**options)
        return step, *w.place(jax.eval_shape(lambda args: args, args), _mesh(devices[:1]))

    return on


def _on_a_mesh(build, **options):
    return lambda devices: build(_mesh(devices), **options)


def _full_size(name, model):
    return lambda devices: getattr(llm, name)(devices=devices, model=model)


def _versions(build, on=_abstract, **versions):
    return {name: on(build, **options) for name, options in {"plain": {}, **versions}.items()}


def _fsdp_by_shard(mesh):
    return w.fsdp(mesh, head=by_hand.head_tiled_in_each_shard(mesh))


_HEAD, _REMAT = {"head": by_hand.tiled_head()}, {"block": nn.remat(w.Block)}
_BATCH = {"differentiate": by_hand.microbatched}

WORKLOADS = {
    **{name: _versions(getattr(w, name)) for name in ("dense", "loss_scaled", "update_only")},
    "gpt": _versions(partial(w.gpt, abstract=True), head=_HEAD, batch=_BATCH),
    "gpt2": _versions(w.gpt2, head=_HEAD, batch=_BATCH, remat=_REMAT, both=_HEAD | _REMAT),
    "fsdp": _versions(w.fsdp, _on_a_mesh, head=_HEAD) | {"by shard": _on_a_mesh(_fsdp_by_shard)},
    "long_context": _versions(w.long_context, remat=_REMAT),
    "layerdrop": _versions(
        w.layerdrop,
        cond={"gate": by_hand.branch},
        checkpoint={"gate": jax.checkpoint(by_hand.branch, static_argnums=1)},
    ),
    "multisteps": _versions(w.multisteps) | {"cond": _abstract(by_hand.multisteps)},
    "scanned": _versions(w.scanned) | {"in loop": _abstract(by_hand.scanned)},
    "unrolled": _versions(w.unrolled)
    | {when: _abstract(by_hand.unrolled, early=when == "early") for when in ("early", "after")},
    "accumulate": _versions(
        partial(w.accumulate, abstract=True), _on_a_mesh, hoisted={"reduce_in_loop": False}
    ),
    "many_psums": _versions(partial(w.many_psums, abstract=True), _on_a_mesh)
    | {"packed": _on_a_mesh(by_hand.packed_psums)},
    **{
        name: _versions(build, expert={"by_hand": True})
        for name, build in patterns.PATTERNS.items()
    },
    **{
        name: {
            kind: _full_size(name, model) for kind, model in {"plain": llm.Llama, **ways}.items()
        }
        for name, ways in llm_by_hand.BY_HAND.items()
    },
}
