"""Generated sums over many trips, of terms that are far larger than the total."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import jaxfuse
from generated.checking import Watched
from generated.meshes import Mesh
from jaxfuse.tolerance import first_difference, tolerance

TRIPS, ROWS, WIDTH = 256, 8, 6


class Trip(NamedTuple):
    """`mean` is over the rows of all devices. `x` lies near `level`, and `rounded` goes to bfloat16."""

    mean: object
    x: object
    level: object
    rounded: object


# Each is small. In these the large values meet before the reduction.
CENTRED = {
    "centred": lambda t: t.mean(t.x - t.level),
    "centred_difference": lambda t: t.mean(t.x - t.x[:, ::-1]),
    "centred_twice": lambda t: t.mean(t.x - t.level) + t.mean(t.level - t.x[:, ::-1]) / 2,
    "rounded_first": lambda t: t.mean(t.rounded(t.x - t.level)),
    "hidden_sign": lambda t: t.mean(t.x) + t.mean(-t.x[:, ::-1]),
    "summed_elements": lambda t: t.mean(t.x[:, :, None] * np.float32([1, -1]) + 0.5).sum(1),
}
CANCELLING = {
    "shifted": lambda t: t.mean(t.x) - t.level,
    "from_the_level": lambda t: t.level - t.mean(t.x),
    "negative_shift": lambda t: t.mean(t.x) + -t.level,
    "difference": lambda t: t.mean(t.x) - t.mean(t.x[:, ::-1]),
    "negated": lambda t: -t.mean(t.x[:, ::-1]) + t.mean(t.x),
    "negative_scale": lambda t: t.mean(2 * t.x) + t.mean(t.x[:, ::-1]) * -2,
    "rounded": lambda t: t.rounded(t.mean(t.x - t.level)),
}
TERMS = CENTRED | CANCELLING
SCALES = {
    "negated": lambda term: -term,
    "halved": lambda term: term / 2,
    "reversed": lambda term: term[::-1],
    "by_column": lambda term: term * np.arange(WIDTH, dtype=np.float32),
}
LOOPS = "scan", "reversed", "while", "nested"


class Summing(NamedTuple):
    """`split` is "shard_map", "automatic" or "tiles". A "large" `start` is undone by the first trip.

    With `is_sorted`, the devices' terms cancel each other. With `is_narrow`, the total is bfloat16.
    """

    split: str
    term: str
    scales: tuple[str, ...] = ()
    loop: str = "scan"
    start: str = "zero"
    is_sorted: bool = False
    is_narrow: bool = False
    devices: int = 2
    bucket_bytes: int | None = None


def _term(case, trip):
    return functools.reduce(lambda x, name: SCALES[name](x), case.scales, TERMS[case.term](trip))


def _inputs(case):
    """In sixteenths, so that no single trip rounds."""
    rng = np.random.default_rng(0)
    level = np.full(WIDTH, 0 if case.is_narrow else 8192, np.float32)
    xs = level + np.round(16 * rng.normal(size=(TRIPS, ROWS, WIDTH))) / 16
    if case.is_sorted:
        apart = 8 if case.is_narrow or case.split == "tiles" else 1024
        xs += np.repeat([apart, -apart], ROWS // 2)[:, None] * np.arange(WIDTH)
    start = np.zeros(WIDTH)
    if case.start == "large":
        xs[0] = level + 2.0**18 * np.arange(WIDTH)
        start = -_exact_term(case, xs[0], level)
    return np.float32(start), level, np.float32(xs)


def _exact_term(case, x, level):
    return _term(case, Trip(lambda x: x.mean(0), np.float64(x), level, lambda x: x))


def _step(case, start, level, xs):
    def mean(x):
        return lax.pmean(x.mean(0), "d") if case.split == "shard_map" else x.mean(0)

    def add(total, x):
        if case.split == "tiles":
            x = x[:, ::-1, ::-1].mean(2)
        trip = Trip(mean, x, level, lambda x: x.astype(jnp.bfloat16).astype(x.dtype))
        return total + _term(case, trip).astype(total.dtype), None

    if case.split == "tiles":  # Only the rows can be cut, and a tile runs the whole loop.
        xs = xs[:, :, ::-1, None] * jnp.ones(4)
    start = jnp.zeros(WIDTH) if case.start == "zero" else start
    start = start.astype(jnp.bfloat16 if case.is_narrow else jnp.float32)
    if case.loop == "while":
        trips = TRIPS * (level[0] >= 0)
        return lax.fori_loop(0, trips, lambda i, total: add(total, xs[i])[0], start)
    if case.loop == "nested":
        inner = lambda total, some: lax.scan(add, total, some)
        return lax.scan(inner, start, xs.reshape(2, -1, *xs.shape[1:]))[0]
    return lax.scan(add, start, xs, reverse=case.loop == "reversed")[0]


def check_sum(case):
    """Returns the passes that acted."""
    start, level, xs = args = _inputs(case)
    step, changed = functools.partial(_step, case), set()
    if case.split == "tiles":
        watched = Watched(jaxfuse.TileRows(case.devices), changed, None)
    else:
        watched = Watched(jaxfuse.CoalesceCollectives(case.bucket_bytes), changed, None)
        mesh, specs = Mesh((case.devices,)).made(), (P(), P(), P(None, "d"))
        args = jax.device_put(args, tuple(jax.NamedSharding(mesh, spec) for spec in specs))
        if case.split == "shard_map":
            step = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=P())
    traced = jaxfuse.fuse(step, passes=[watched], strict=True).trace(*args)
    if not changed:
        return changed
    actual, expected = traced.lower().compile()(*args), jax.jit(step)(*args)
    difference = first_difference(actual, expected)
    if difference and case.is_narrow:  # A narrow total drifts under `jit` too.
        exact = start + sum(_exact_term(case, x, level) for x in xs)
        error, usual = (np.abs(np.float64(each) - exact).max() for each in (actual, expected))
        if error <= usual + tolerance(actual.dtype) * np.abs(exact).max():
            return changed
    assert difference is None, difference
    return changed
