"""The families whose cases are no `Program`, and have a check of their own."""

from generated import built_steps as built
from generated import donation, sums
from generated import held_arrays as held
from generated.meshes import Mesh


def donating(draw):
    mesh = Mesh((4,), w=draw.choice([(), ("d",)])) if draw.chance(0.35) else None
    tie = draw.choice(["other", "other", "state"])
    call = lambda: donation.Call(draw.chance(0.5), draw.choice([tie, tie, "none"]))
    # The runtime loses an array that it refuses only now and then.
    last = donation.Call(True, tie, times=30 if mesh else 2)
    calls = *draw.some(1, 2, call), last, donation.Call(True)
    leaves = draw.some(1, 3, lambda: draw.name(donation.UPDATES))
    return donation.Donating(leaves, draw.name(donation.METRICS, ["closed_over"]), calls, mesh)


def cancelling_sums(draw):
    split = draw.choice(["shard_map", "shard_map", "automatic", "automatic", "tiles"])
    is_narrow = draw.chance(0.15)
    loop = draw.choice(["scan", "nested"]) if split == "tiles" else draw.name(["scan"], sums.LOOPS)
    term = draw.name(sums.CENTRED, sums.CENTRED, sums.CANCELLING)
    return sums.Summing(
        split,
        term,
        scales=draw.some(0, 2, lambda: draw.name(sums.SCALES)),
        loop=loop,
        start="large" if not is_narrow and loop != "reversed" and draw.chance(0.15) else "zero",
        is_sorted=draw.chance(0.8 if is_narrow or term == "rounded" else 0.2),
        is_narrow=is_narrow,
        devices=draw.choice([2, 2, 4]),
        bucket_bytes=draw.choice([None, 1024]),
    )


def _data_parallel(draw):
    mesh = Mesh(draw.choice([(2,), (4,), (2, 2)]))
    return mesh._replace(explicit=mesh.names) if draw.chance(0.25) else mesh


def built_steps(draw):
    mesh = _data_parallel(draw) if draw.chance(0.4) else None
    return built.Building(
        errors=draw.name(*[built.ERRORS] * 7, built.MIXING_ERRORS),
        losses=draw.some(1, 2, lambda: draw.name(*[built.LOSSES] * 9, built.MIXING_LOSSES)),
        aux=tuple(draw.sample(list(built.AUX), draw.randint(0, 3))),
        has_penalty=draw.chance(0.3),
        accumulate=draw.choice([1, 1, 2, 4] if mesh else [2, 4, 8]),
        mesh=mesh,
        shard_optimizer=bool(mesh) and draw.chance(0.2),
    )


def held_arrays(draw):
    step = draw.name(held.LINEN, held.LINEN, held.NNX)
    case = held.Holding(step, draw.name(held.OPTIMIZERS), (False,) * draw.randint(1, 3))
    if step == "built":
        mesh = _data_parallel(draw) if draw.chance(0.3) else None
        return case._replace(accumulate=draw.randint(1, 2), mesh=mesh)
    return case._replace(calls=(*case.calls, True)) if draw.chance(0.3) else case
