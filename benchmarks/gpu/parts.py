"""What each part measures. It yields names, each with a function that returns some figures."""

import math
import statistics
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxfuse
from benchmarks import kernels, prices, workloads
from benchmarks.gpu import steps
from benchmarks.measure import MIB, entrant, fuse, jit, race
from benchmarks.targets import filled, tiled
from jaxfuse.cost.compiled import read_figures
from jaxfuse.kernels import probe
from jaxfuse.kernels.attention import KernelCall, installed
from jaxfuse.kernels.build import backends


def seconds_of(entrants, small, calls=10):
    """Each entrant's seconds a call, in each of some paired rounds."""
    return race(entrants, rounds=2 if small else 7, calls=1 if small else calls)


def against_jit(build, small, **variants):
    """One measurement for each variant, which is a list of passes. `jit` is compiled once."""
    shared = {}

    def measure(passes):
        if not shared:
            step, *args = build()
            shared.update(step=step, args=args, baseline=jit(step).lower(*args).compile())
        args, fused = shared["args"], fuse(shared["step"], passes=passes)
        programs = {"jit": shared["baseline"], "fuse": fused.lower(*args).compile()}
        times = steps.paired(programs, args, small)
        return steps.comparison(fused, programs, args, times)

    return [(name, partial(measure, passes)) for name, passes in variants.items()]


def named(prefix, measurements):
    return [(f"{prefix}, {name}", measure) for name, measure in measurements]


def machine(small):
    device = jax.devices()[0]

    def describe():
        runtime = " ".join(device.client.platform_version.split())
        versions = {"jax": jax.__version__, "runtime": runtime}
        allocator = {"allocator_bytes": (device.memory_stats() or {}).get("bytes_limit")}
        return {"kind": device.device_kind, "count": jax.device_count(), **allocator, **versions}

    def works(backend):
        probe.require(backend, [device])
        return {"interpreted": backend.interpret}

    yield "device", describe
    for backend in backends("auto", device.platform != "gpu", device):
        yield f"test kernel, {backend.title}", partial(works, backend)


def costs(small):
    """Slopes between a short and a long program, so that the cost of a call cancels."""
    counts = (2, 8) if small else (16, 144)

    def slope(link):
        def chain(count, x, flags):
            for i in range(count):
                x = lax.optimization_barrier(link(flags[i], x))
            return x

        args = jnp.ones(128), jnp.arange(counts[1]) % 2 == 0
        chains = {n: entrant(jit(partial(chain, n)), *args) for n in counts}
        short, long = map(statistics.median, seconds_of(chains, small, calls=50).values())
        return (long - short) / (counts[1] - counts[0])

    def launch():
        return {"microseconds": 1e6 * slope(lambda _, x: jnp.sin(x))}

    def cond():
        branch = slope(lambda flag, x: lax.cond(flag, jnp.sin, jnp.cos, x))
        select = slope(lambda flag, x: jnp.where(flag, jnp.sin(x), jnp.cos(x)))
        found = {"microseconds": 1e6 * branch, "select_microseconds": 1e6 * select}
        n = 64 if small else 4096
        for dtype in ("float32", "bfloat16"):
            x = jnp.eye(n, dtype=dtype)
            [times] = seconds_of({"": entrant(jit(jnp.matmul), x, x)}, small).values()
            flops = (branch - select) * 2 * n**3 / statistics.median(times)
            found[f"log2_{dtype}_flops"] = math.log2(max(flops, 1))
        return found

    return [("a launch", launch), ("a cond", cond)]


def head(small, rows):
    """Abstract. A layer under a large vocabulary: the step that tiling is for, quick to compile."""
    width, vocab = (16, 256) if small else (768, 50304)
    shapes = {"up": (width, 4 * width), "down": (4 * width, width), "table": (vocab, width)}
    params = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}

    def loss(params, x):
        params = jax.tree.map(lambda w: w.astype(x.dtype), params)
        labels = (jnp.abs(x[:, 0]) * vocab).astype(jnp.int32) % vocab
        hidden = workloads.residual_mlp(x, params)
        return workloads.token_loss(hidden, params["table"], labels, 1 / rows)

    return workloads.training(loss, params, jax.ShapeDtypeStruct((rows, width), jnp.bfloat16))


def peak(small):
    """The allocator's peak only rises, so the smaller program goes first, and nothing is tuned."""
    step, *shapes = head(small, 64 if small else 16384)
    device = jax.devices()[0]
    options = {"xla_gpu_autotune_level": 0} if device.platform == "gpu" else {}

    def measure(wrapped):
        compiled = wrapped.lower(*shapes).compile(options)
        args = jax.block_until_ready(filled((step, *shapes))[1:])
        before = device.memory_stats()
        jax.block_until_ready(compiled(*args))
        found = {"compiled_mib": read_figures(compiled).peak_bytes / MIB}
        if not before:
            return found | {"status": "skipped", "reason": "this device counts no bytes"}
        real = device.memory_stats()["peak_bytes_in_use"] / MIB
        found |= {"real_mib": real, "ratio": real / found["compiled_mib"]}
        return found | {"real_mib_before_the_call": before["peak_bytes_in_use"] / MIB}

    yield "8 tiles", partial(measure, fuse(step, passes=tiled(8)))
    yield "jit", partial(measure, jit(step))


def fuse_elementwise(small):
    interpret = jax.default_backend() != "gpu"
    always = jaxfuse.FuseElementwise("always", interpret=interpret)

    def update(size, leaves):
        params = [jnp.ones(size) for _ in range(leaves)]
        tx = optax.adamw(1e-3)
        return partial(workloads.apply, tx), (params, tx.init(params)), params

    def bandwidth():
        grads = [
            jnp.full(128 if small else 2**22, 0.01, "float32") for _ in range(2 if small else 16)
        ]
        moved = kernels.ACCESSES * sum(leaf.nbytes for leaf in grads)
        times = seconds_of(kernels.update_entrants(grads, always), small)
        return {f"{name}_gb_s": moved / statistics.median(t) / 1e9 for name, t in times.items()}

    for size, leaves in [(128, 2)] if small else [(1024, 64), (2**16, 64), (2**20, 32)]:
        build = partial(update, size, leaves)
        yield from named(f"AdamW on {leaves} x {size}", against_jit(build, small, always=[always]))
    yield "AdamW against a copy", bandwidth


def fuse_attention(small):
    """Each back end beside its kernel called by hand. The target is 1.05x that time."""
    interpret, shape = jax.default_backend() != "gpu", (1, 8, 2, 8) if small else (2, 4096, 16, 128)

    def step_with(attend):
        loss = lambda qkv: attend(*qkv).astype("float32").sum()
        return lambda qkv: [x - 1e-3 * g for x, g in zip(qkv, jax.grad(loss)(qkv))]

    def measure(backend):
        if backend not in installed(backend):
            return {"status": "skipped", "reason": "Tokamax is not installed"}
        args = ([jax.random.normal(jax.random.key(n), shape, "bfloat16") for n in range(3)],)
        plain = step_with(partial(jax.nn.dot_product_attention, is_causal=True))
        by_hand = KernelCall(backend, interpret, shape[-1] ** -0.5, None, True, None, ())
        fused = fuse(plain, passes=[jaxfuse.FuseAttention(backend=backend, interpret=interpret)])
        each = {"jit": jit(plain), "fuse": fused, "by_hand": jit(step_with(by_hand))}
        programs = {name: step.lower(*args).compile() for name, step in each.items()}
        times = steps.paired(programs, args, small)
        ratio = statistics.median(a / b for a, b in zip(times["fuse"], times.pop("by_hand")))
        del programs["by_hand"]
        return steps.comparison(fused, programs, args, times) | {"time_to_that_by_hand": ratio}

    return [(backend, partial(measure, backend)) for backend in ("cudnn", "mosaic")]


def select_to_cond(small):
    def dropped_layers(width):
        def loss(params, batch):
            x, keep = batch
            for i, w in enumerate(params):
                x = jnp.where(keep[i], workloads.residual_mlp(x, w), x)
            return (x**2).mean()

        square = jnp.full((width, width), 1 / width, "float32")
        params = [{"up": square, "down": square}] * 4
        return workloads.training(loss, params, (square, jnp.arange(4) % 2 == 0), optax.sgd(1e-3))

    # On both sides of the estimated cost of a `cond`.
    for width in [16] if small else [512, 1536, 4096]:
        build, passes = partial(dropped_layers, width), [jaxfuse.SelectToCond("always")]
        yield from named(f"layers of width {width}", against_jit(build, small, always=passes))


def tile_rows(small):
    variants = {f"{n} tiles": [jaxfuse.TileRows(n)] for n in ((2,) if small else (2, 8, 32))}
    for rows in (32, 64) if small else (2048, 8192, 32768):
        build = lambda rows=rows: filled(head(small, rows))
        yield from named(f"{rows} rows", against_jit(build, small, **variants))


def chain_updates(small):
    build = lambda: filled(workloads.scanned(*((64, 4) if small else (1024, 16))))
    return against_jit(build, small, scanned=[jaxfuse.ChainUpdates()])


def release_buffers(small):
    def deep():
        def loss(params, x):
            for w in params:
                x = workloads.residual_mlp(x, w)
            return (x**2).mean()

        width, rows = (16, 512) if small else (512, 32768)
        layer = {
            "up": jnp.full((width, 4 * width), 1e-3, "float32"),
            "down": jnp.zeros((4 * width, width)),
        }
        return workloads.training(loss, [layer] * (2 if small else 6), jnp.ones((rows, width)))

    return against_jit(deep, small, activations=[jaxfuse.ReleaseBuffers("always")])


def safe_where(small):
    def masked():
        def loss(w, x):
            y = x * w
            return jnp.where(y > 0, jnp.sqrt(y), 0).sum()

        x = jnp.ones((8, 128) if small else (4096, 4096))
        return workloads.training(loss, x, x, optax.sgd(1e-3))

    return against_jit(masked, small, masked=[jaxfuse.SafeWhere()])


def coalesce_collectives(small):
    """It needs several devices: on one nothing travels, and the pass changes nothing."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("d",))

    def accumulated():
        def step(w, batches):
            gradient = jax.grad(lambda w, x: jnp.tanh(x @ w).mean())
            add = lambda total, x: (total + lax.pmean(gradient(w, x), "d"), None)
            return w - 1e-3 * lax.scan(add, jnp.zeros_like(w), batches)[0]

        width, spec = 16 if small else 4096, jax.P(None, "d")
        specs = {"in_specs": (jax.P(), spec), "out_specs": jax.P(), "check_vma": False}
        w = workloads.place(np.eye(width, dtype="float32"), mesh)
        batches = workloads.place(np.ones((8, 64 * mesh.size, width), "float32"), mesh, spec)
        return jax.shard_map(step, mesh=mesh, **specs), w, batches

    measurements = against_jit(accumulated, small, accumulated=[jaxfuse.CoalesceCollectives()])
    return named(f"a mesh of {mesh.size}", measurements)


MEASUREMENTS = {
    "machine": machine,
    "costs": costs,
    "prices": prices.measurements,
    "peak": peak,
    "FuseElementwise": fuse_elementwise,
    "FuseAttention": fuse_attention,
    "SelectToCond": select_to_cond,
    "TileRows": tile_rows,
    "ChainUpdates": chain_updates,
    "ReleaseBuffers": release_buffers,
    "SafeWhere": safe_where,
    "CoalesceCollectives": coalesce_collectives,
    "defaults": steps.by_default,
    "limits": steps.under_limits,
}
