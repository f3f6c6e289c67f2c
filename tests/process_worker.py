"""One of the two processes of `test_processes.py`. Prints what it found as one line of JSON."""

import hashlib
import itertools
import json
import re
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.experimental import multihost_utils
from jaxlib import _jax

import jaxfuse
from benchmarks.workloads import place
from jaxfuse._jax import meeting
from jaxfuse.cost.compiled import read_figures
from jaxfuse.kernels import agreement, probe, trials
from jaxfuse.kernels.mosaic import Mosaic
from jaxfuse.planner import cache, capacity
from jaxfuse.tolerance import first_difference
from jaxfuse.tuning import tune


def training(mesh):
    rng = np.random.default_rng(0)
    params = {name: rng.normal(size=(8, 8)).astype(np.float32) for name in ("a", "b", "c")}
    batches = rng.normal(size=(4, 4, 8)).astype(np.float32)

    def loss(params, x):
        for w in params.values():
            x = jnp.tanh(x @ w)
        return lax.pmean((x**2).mean(), "d")

    def step(params, batches):
        add = lambda total, x: (jax.tree.map(jnp.add, total, jax.grad(loss)(params, x)), None)
        total, _ = lax.scan(add, jax.tree.map(jnp.zeros_like, params), batches)
        return jax.tree.map(lambda w, g: w - 0.1 * g, params, total)

    step = jax.shard_map(step, mesh=mesh, in_specs=(P(), P(None, "d")), out_specs=P())
    return step, place(params, mesh), place(batches, mesh, P(None, "d"))


def train(step, state, batches):
    for _ in range(3):
        state = jax.block_until_ready(step(state, batches))
    return state


def limited(mesh, process):
    """One sequence a device, under automatic sharding."""

    def loss(w, x):
        return jnp.sin(jax.nn.softmax(x @ w @ x.swapaxes(1, 2)) @ x).mean()

    rng = np.random.default_rng(0)
    w, x = (rng.normal(size=shape).astype(np.float32) for shape in ((4, 4), (2, 512, 4)))
    args = place(w / 4, mesh), place(x, mesh, P("d"))
    fused = jaxfuse.fuse(jax.grad(loss), memory_limit="1MiB", strict=True)
    steps = jax.jit(jax.grad(loss)), fused
    shorter = args[0], place(x[:, :448], mesh, P("d"))
    if process == 0:  # Alone, and before there is a plan to start from.
        fused.trace(*shorter)
    results = ([step(*each) for each in (args, shorter)] for step in reversed(steps))
    return {
        "difference": first_difference(*results),
        "nearby": fused._prepared_for(shorter).rewritten.turns[-1].findings[0].message,
        "peaks": [read_figures(each.lower(*args).compile()).peak_bytes for each in steps],
        "text": hashlib.sha256(fused.lower(*args).as_text().encode()).hexdigest(),
    }


def cached_in_one(mesh, process):
    """Process 0 has a plan on its disk that the search wouldn't choose. Returns how each is tiled."""
    step = jax.grad(lambda w, x: jnp.sin(x @ w).sum())
    args = (
        place(np.ones((4, 64), "float32"), mesh),
        place(np.ones((64, 4), "float32"), mesh, P("d")),
    )
    forced = jaxfuse.fuse(step, passes=[jaxfuse.TileRows(4)])._prepared_for(args).rewritten.plan
    read = cache.PlanCache.read

    def read_what_one_has(self):
        if process == 0:
            self.write(cache.Entry(forced))
        return read(self)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(jaxfuse._jax, "compilation_cache_folder", lambda: Path(folder)),
        mock.patch.object(cache.PlanCache, "read", read_what_one_has),
    ):
        fused = jaxfuse.fuse(step, strict=True)
        difference = first_difference(fused(*args), jax.jit(step)(*args))
        return {"difference": difference, "loops": str(fused.trace(*args).jaxpr).count("scan[")}


def smallest_device():
    """Of two that report different sizes."""
    like = lambda device: SimpleNamespace(
        id=device.id,
        process_index=device.process_index,
        client=device.client,
        platform=device.platform,
        memory_stats=lambda: {"bytes_limit": 9000 - 1000 * device.process_index},
    )
    with mock.patch.object(capacity, "offline_memory", lambda device: None):
        return capacity.room_on(list(map(like, jax.devices()))).pool


def one_fails_to_compile(mesh, process):
    """What a limit raises, and what `tune` finds, if only process 1's compiler runs out of memory."""
    compile_, calls = jax.stages.Lowered.compile, itertools.count(1)

    def failing_on(call):
        def compile_or_fail(*args, **kwargs):
            if next(calls) == call and process == 1:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Autotuning failed")
            return compile_(*args, **kwargs)

        return mock.patch.object(jax.stages.Lowered, "compile", compile_or_fail)

    step, state, batches = training(mesh)
    found = {"raised": None}
    with failing_on(1):
        try:
            jaxfuse.fuse(step, memory_limit="1MiB").lower(state, batches)
        except jaxfuse.JaxfuseError as error:
            found["raised"] = str(error)
    with failing_on(next(calls) + 2):
        tuned = tune(step, {"a": state["a"]}, batches, passes=[jaxfuse.CoalesceCollectives()])
    return found | {"failed": [row.name for row in tuned.rows if row.error]}


def lowered_alone(process):
    """Process 0 lowers while the other waits for it elsewhere. Returns what each fitted the step in."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("d",))
    stats = lambda device: {"bytes_limit": (1 + process) << 30}
    with (
        mock.patch.object(type(jax.devices()[0]), "memory_stats", stats),
        mock.patch.object(capacity, "_PATIENCE_SECONDS", 3600),
        mock.patch.object(capacity, "answers", lambda _, *rest: meeting.answers("anew", *rest)),
    ):
        for turn in range(2):
            if turn == process:
                fused = jaxfuse.fuse(jnp.sin, memory_limit="auto")
                report = str(fused.explain(place(np.ones(4, "float32"), mesh)))
            multihost_utils.sync_global_devices("turn")
    return re.search(r"fits in (\S+ \w+)", report)[1]


def verdicts(process):
    """What this process is told of back ends that work in both, fail in one, or are asked late."""

    def try_out(backend, device):
        if backend.title == "broken" and process == 1:
            raise RuntimeError("no toolkit")

    def verdict(title, devices=None):
        backend = type("Named", (Mosaic,), {"title": title})(interpret=False)
        try:
            jax.eval_shape(lambda: probe.require(backend, devices or jax.devices()))
        except (trials.Unusable, agreement.NoAnswer) as error:
            return str(error)

    probe._try_out = try_out
    found = {title: verdict(title) for title in ("sound", "broken")}
    found["local"] = verdict("broken", jax.local_devices())
    agreement.PATIENCE_SECONDS = 1
    for turn in range(2):
        if turn == process:
            found["late"] = verdict("late")
        multihost_utils.sync_global_devices("turn")
    return found


def main(port, process):
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    # Left to itself, Gloo listens on whatever address the host name has.
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.distributed.initialize(
        address, 2, process, coordinator_bind_address=address, initialization_timeout=60
    )
    step, state, batches = training(mesh := jax.sharding.Mesh(np.array(jax.devices()), ("d",)))
    expected = train(jax.jit(step), state, batches)
    runs = []
    for passes in (None, [jaxfuse.CoalesceCollectives(bucket_bytes=512)]):
        fused = jaxfuse.fuse(step, passes=passes, strict=True)
        lowered = fused.lower(state, batches)
        runs.append(
            {
                "difference": first_difference(
                    train(fused, state, batches), expected, before=state
                ),
                "in_loops": read_figures(lowered.compile()).collectives_in_loops,
                "text": hashlib.sha256(lowered.as_text().encode()).hexdigest(),
            }
        )
    tuned = tune(step, {"a": state["a"]}, batches, passes=[jaxfuse.CoalesceCollectives()])
    errors = [row.error for row in tuned.rows if row.error]
    found = {"runs": runs, "tuned": repr(tuned.passes), "errors": errors}
    found |= {"limited": limited(mesh, process), "allocator": smallest_device()}
    found |= {"cached in one": cached_in_one(mesh, process)}
    found |= {"one fails": one_fails_to_compile(mesh, process), "alone": lowered_alone(process)}
    print(json.dumps(found | {"kernels": verdicts(process)}), flush=True)
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
