"""Draws cases. Each family gives some passes, or some part of the contract, work to do."""

import jaxfuse
from generated import operations as ops
from generated import updates
from generated.draws import PLAIN, SKIP, Draw
from generated.forced import TinyRegions
from generated.limits import is_beyond_jax
from generated.meshes import Mesh
from generated.program import Program
from generated.scope import FROM_DATA
from generated.standalone import built_steps, cancelling_sums, donating, held_arrays
from generated.ties import BARE_TIES, HARMLESS_TIES, ROOTS_OF_TIES, SHARP_TIES
from generated.transformations import Grad, Pending, Scan, Shard, Squared, Vmap
from generated.updates import Accumulate, Train
from generated.wrappers import (
    BLOCKS,
    BRANCHING,
    CALLS,
    GATES,
    KEEPING_GATES,
    LOOPS,
    ROW_MASKS,
    Layer,
)

AROUND = GATES, CALLS, CALLS, LOOPS, BRANCHING


def gates(draw):
    return draw.program(draw.gated(GATES, draw.tables(), AROUND), draw.stack(draw.fuse(SKIP)))


def special_values(draw):
    tables = ops.SPECIAL, ops.SPECIAL, ops.GUARDED, ops.ROWWISE
    layers = draw.gated(KEEPING_GATES, tables, (KEEPING_GATES, CALLS, LOOPS))
    others = [draw.forced(draw.choice(["TileRows", "Recompute"]))] * draw.chance(0.15)
    stack = [draw.fuse(SKIP, *others)]
    if draw.chance(0.7):
        stack.insert(draw.chance(0.3), Grad(draw.chance(0.5)))
    if draw.chance(0.2):
        stack.insert(draw.randint(0, len(stack)), draw.vmap())
    return draw.program(layers, tuple(stack), dtype="float32")


def derivatives(draw):
    """Custom rules, which run only once a gradient is taken outside."""
    tables = ops.CUSTOM, ops.EFFECTS
    if draw.chance(0.35):
        return draw.program(draw.gated(BLOCKS, tables, [CALLS]), draw.stack(Grad(), grad=0))
    name = draw.choice(["SelectToCond"] * 3 + ["TileRows", "SafeWhere"])
    stack = draw.stack(draw.fuse(draw.forced(name)), Grad(draw.chance(0.5)), grad=0.05)
    return draw.program(draw.gated(GATES, tables, [CALLS, LOOPS]), stack)


def keys(draw):
    tables = ops.RANDOM, ops.RANDOM, ops.ROWWISE
    if draw.chance(0.5):
        return draw.program(draw.gated(BLOCKS, tables, [CALLS]), draw.stack(grad=0.9, vmap=0.5))
    layers = (*draw.gated(GATES, tables, [CALLS, LOOPS]), draw.layer([ops.ROWWISE]))
    others = [draw.forced(draw.choice(["TileRows", "Recompute"]))] * draw.chance(0.2)
    return draw.program(layers, draw.stack(draw.fuse(SKIP, *others), vmap=0.6))


def named_axes(draw):
    tables, rows = (ops.COLLECTIVES,) * 4 + (ops.PER_DEVICE, ops.CUSTOM), draw.vmap("rows")
    if draw.chance(0.35):
        return draw.program(draw.gated(BLOCKS, tables, [CALLS]), draw.stack(rows, vmap=0.05))
    fuse = draw.fuse(SKIP if draw.chance(0.85) else draw.forced("TileRows"))
    order = (fuse, rows) if draw.chance(0.85) else (rows, fuse)
    return draw.program(draw.gated(GATES, tables, [CALLS, LOOPS]), draw.stack(*order, vmap=0.05))


def blocks(draw):
    tables = (*draw.tables(), ops.SPECIAL) if draw.chance(0.1) else draw.tables()
    layers = draw.gated(BLOCKS, tables, (BLOCKS, CALLS, LOOPS))
    fused = not Program(layers, ()).has(ops.SPECIAL) and draw.chance(0.08)
    required = [draw.fuse(SKIP, draw.forced("TileRows"))] * fused
    return draw.program(layers, draw.stack(*required, grad=0.9, vmap=0.35))


def tiles(draw):
    tables = (*draw.tables(), ops.ROWWISE)
    layers = draw.in_context(draw.work(tables, AROUND), tables, AROUND)
    return draw.program(layers, draw.stack(draw.fuse(draw.forced("TileRows")), vmap=0.1))


def regions(draw):
    tables = (*draw.tables(), ops.WIDE, ["dropped_pairs"])
    core = Layer("dense"), draw.layer([ops.WIDE] * 5 + [["dropped_pairs"]], AROUND)
    layers = draw.in_context((*core, *[draw.layer(tables)] * draw.chance(0.4)), tables, AROUND)
    passes = [draw.forced("TileRegions")]
    if draw.chance(0.25):
        passes.insert(draw.chance(0.5), draw.forced(draw.choice(["Recompute", "TileRows"])))
    return draw.program(layers, draw.stack(draw.fuse(*passes), grad=0.9, vmap=0.1))


def ties(draw):
    table = draw.choice([BARE_TIES] * 3 + [SHARP_TIES] * 2 + [ROOTS_OF_TIES, HARMLESS_TIES])
    layers = Layer("dense"), Layer(draw.name(table), draw.randrange(6))
    if draw.chance(0.15):
        layers = (draw.wrapped([CALLS, LOOPS], layers),)
    regions = TinyRegions(draw.choice([(0,), (0,), (0, 1)]), draw.choice([8, 40, 100, 200]))
    others = [draw.forced(draw.choice(["Recompute", "Recompute", "TileRows"]))]
    passes = draw.choice([[regions]] * 4 + [others, [*others, regions], [regions, *others]])
    stack = (
        *[Grad(draw.chance(0.5))] * (passes != [regions] or draw.chance(0.4)),
        draw.fuse(*passes),
    )
    return draw.program(layers, stack, dtype="float32", compiled=False)


def long_loops(draw):
    tables = (*draw.tables(), ops.WIDE)
    layers = draw.work(tables, AROUND)
    for _ in range(draw.randint(1, 2)):
        layers = (draw.wrapped([LOOPS, ["stacked"]], layers),)
    names = draw.sample(["SegmentLoops", "SegmentLoops", "Recompute", "TileRegions"], 2)
    return draw.program(
        layers, (draw.derivative(), draw.fuse(*map(draw.forced, names)), *_outside(draw))
    )


def _with_its_own(draw, name, table, inner):
    tables = draw.tables()
    core = draw.some(1, 2, lambda: draw.layer([table], AROUND))
    passes = [
        draw.forced(name),
        *[draw.forced(draw.choice(["TileRows", "Recompute"]))] * draw.chance(0.15),
    ]
    stack = *inner, draw.fuse(*passes), *(_outside(draw) if inner else [Grad()])
    return draw.program(draw.in_context(core, tables, AROUND), stack)


def scatters(draw):
    # Any other update touches every row.
    sparse = Train(draw.some(0, 1, lambda: draw.choice(["schedule", "clip", "gated"])))
    update = draw.train() if draw.chance(0.3) else sparse
    return _with_its_own(draw, "FoldScatters", ops.LOOKUPS, [update])


def repeats(draw):
    return _with_its_own(draw, "BatchRepeats", ops.REPEATED, [draw.derivative()] * draw.chance(0.7))


def stacks(draw):
    return _with_its_own(draw, "SinkIntoLoops", ops.STACKS, [draw.derivative()] * draw.chance(0.7))


def products(draw):
    inner = [draw.derivative()] * draw.chance(0.75)
    return _with_its_own(draw, "SimplifyProducts", ops.PRODUCTS, inner)


def masks(draw):
    core = Layer("dense"), draw.layer([ops.MASKED])
    layers = draw.in_context(core, draw.tables(), AROUND)
    return draw.program(layers, draw.stack(draw.fuse(jaxfuse.SafeWhere()), grad=1, vmap=0.1))


def masked_rows(draw):
    tables = (*draw.tables(), ops.ROWWISE, ops.ROWWISE, ops.WIDE)
    around = CALLS, LOOPS, ROW_MASKS, ["cond"]
    layers = draw.in_context(
        (draw.wrapped([ROW_MASKS], draw.work(tables, around)),), tables, AROUND
    )
    layers += (draw.wrapped([ROW_MASKS], draw.work([ops.ROWWISE])),) * draw.chance(0.25)
    passes = [draw.forced("SkipMasked")]
    if draw.chance(0.2):
        passes.insert(draw.chance(0.5), draw.forced(draw.choice(["TileRows", "Recompute"])))
    return draw.program(layers, (*draw.stack(vmap=0.15), draw.fuse(*passes)))


def sharded_masks(draw):
    mesh = Mesh(draw.choice([(2,), (2, 2)]), x=("d",), ambient=draw.chance(0.5))
    if "m" in mesh.names:
        mesh = mesh._replace(w=draw.choice([("m",), (None, "m")]))
    layers = (draw.wrapped([ROW_MASKS], draw.work([ops.ROWWISE, ops.MIXING], [CALLS])),)
    stack = [draw.derivative()]
    if draw.chance(0.4):
        layers = (
            layers[0]._replace(name=draw.choice(["rows_where", "rows_times", "rows_summed"])),
        )
        stack.insert(draw.chance(0.5), draw.shard(mesh.names))
    return draw.on_mesh(layers, (*stack, draw.fuse(draw.forced("SkipMasked"))), mesh)


def _outside(draw):
    return draw.choice([()] * 16 + [(Grad(),), (draw.vmap(),), (draw.vmap(),), (Scan(),)])


def recomputation(draw):
    tables = draw.tables()
    layers = _stack_of_layers(draw, tables) if draw.chance(0.3) else draw.work(tables, AROUND)
    return draw.program(layers, (Grad(), draw.fuse(draw.forced("Recompute")), *_outside(draw)))


def _stack_of_layers(draw, tables):
    return (Layer("stacked", draw.pick(), (Layer("dense"), draw.layer(tables, AROUND))),)


def chained_updates(draw):
    # A global norm makes every update wait for all gradients.
    update = draw.train(without=("clipped", "skipped") if draw.chance(0.7) else ())
    stack = update, draw.fuse(draw.forced("ChainUpdates")), *_outside(draw)
    return draw.program(_stack_of_layers(draw, draw.tables()), stack)


def buffers(draw):
    layers = Layer("outer"), draw.layer(draw.tables()), Layer("dense"), Layer("outer", 1)
    return draw.program(layers, (Grad(), draw.fuse(draw.forced("ReleaseBuffers")), *_outside(draw)))


def ensembles(draw):
    """Several passes in any order, each with work of its own."""
    work = {
        "FoldScatters": ops.LOOKUPS,
        "BatchRepeats": ops.REPEATED,
        "SinkIntoLoops": ops.STACKS,
        "SafeWhere": ops.MASKED,
        "ReleaseBuffers": ["outer"],
    }
    names = draw.sample(list(work), 3)
    layers = tuple(Layer(draw.name(work[name])) for name in names)
    names += ["ChainUpdates"] * draw.chance(0.6)
    draw.shuffle(names)
    stack = [draw.fuse(*map(draw.forced, names))]
    stack.insert("SafeWhere" in names and draw.chance(0.7), draw.train())
    return draw.program(layers, tuple(stack))


def several(draw):
    names = ["SelectToCond", "TileRows", "ChainUpdates", "ReleaseBuffers", "SafeWhere", "Recompute"]
    passes = map(draw.forced, draw.sample(names, 3))
    layers = draw.gated(GATES, draw.tables(), AROUND)
    return draw.program(layers, (draw.derivative(), draw.fuse(*passes), *_outside(draw)))


def defaults(draw):
    """Large enough for skipping to pay."""
    tables = ops.ROWWISE.keys() - {"outer"}, ops.CUSTOM, ops.GUARDED
    layers = draw.gated(KEEPING_GATES, [sorted(table) for table in tables], [CALLS, LOOPS])
    stack = draw.stack(draw.fuse(*jaxfuse.default_passes()), vmap=0.05)
    return draw.program(layers, stack, rows=64, width=64, dtype="float32")


def kernels(draw):
    backend, min_ops = draw.choice(["auto", "mosaic"]), draw.choice([2, 3, 4, 4])
    fuse = draw.fuse(jaxfuse.FuseElementwise("always", backend, interpret=True, min_ops=min_ops))
    layers = Layer("dense"), *[draw.layer(draw.tables())] * draw.chance(0.25)
    stack = draw.train(draw.randint(1, 2)), fuse, *_outside(draw)
    return draw.program(layers, stack, compiled=True, width=draw.choice([4, 4, 12]))


def convolutions(draw):
    """With no loop or branch of their own, so every convolution should have the fast layout."""
    layers = draw.some(1, 2, lambda: draw.layer([ops.CONVOLUTIONS]))
    kind = draw.choice(["SelectToCond", "TileRows", "block"])
    if kind != "TileRows":
        layers = (draw.wrapped([BLOCKS if kind == "block" else GATES], layers),)
    stack = [Grad(of_data=True)]
    if kind != "block":
        passes = draw.forced(kind), *[draw.forced("Recompute")] * draw.chance(0.2)
        stack.insert(draw.chance(0.7), draw.fuse(*passes))
    return draw.program(layers, tuple(stack), compiled=True, dtype="float32")


# They move elements between rows or columns, and so between the devices of an automatic axis.
_MOVING = ["halves", "reordered", "rolled", "cumsum"]
_COMMUNICATING = ops.COLLECTIVES, ops.COLLECTIVES, ops.COLLECTIVES, ops.PER_DEVICE, ops.CUSTOM


def _in_shards(draw, mesh, stack, tables, late_fuse=0.6):
    """A gate or a block, under `stack` and perhaps a gradient."""
    stack, is_block = list(stack), draw.chance(0.4)
    if is_block and draw.chance(0.6):
        # A block sums the gradient of shared weights itself. A gate is declined if it reads them.
        shared = lambda shard: shard._replace(own=tuple(set(shard.own) - {"params"}))
        stack = [shared(each) if type(each) is Shard else each for each in stack]
    if draw.chance(0.2):
        explicit = draw.choice([mesh.names, mesh.names[:1], mesh.names[-1:]])
        if not any(type(each) is Vmap and each.spmd_axis_name for each in stack):
            mesh = mesh._replace(explicit=explicit, x=(), w=(), ambient=True)
    if not is_block:
        others = [draw.forced(draw.choice(["TileRows", "Recompute"]))] * draw.chance(0.4)
        stack.insert(len(stack) if draw.chance(late_fuse) else 0, draw.fuse(SKIP, *others))
    batches = any(type(each) is Vmap for each in stack)
    if draw.chance(0.8 if batches else 0.45):
        nested = sum(type(each) is Shard for each in stack) > 1
        outermost = not nested and draw.chance(0.7)
        stack.insert(
            len(stack) if outermost else draw.randint(0, len(stack)), Grad(draw.chance(0.3))
        )
    if draw.chance(0.03):
        stack.insert(draw.randint(0, len(stack)), Scan())
    layers = (draw.wrapped([BLOCKS if is_block else GATES], draw.work(tables, [CALLS])),)
    return draw.on_mesh(layers, tuple(stack), mesh)


def _mesh(draw, *sizes):
    return Mesh(draw.choice(sizes), x=draw.choice([(), ("d",)]), ambient=draw.chance(0.5))


def manual(draw):
    mesh = _mesh(draw, (2,), (4,), (2, 2))
    other = draw.choice([ops.RANDOM, ops.GUARDED, ops.EFFECTS, ops.ROWWISE])
    stack = [draw.shard(mesh.names), *[Vmap()] * draw.chance(0.15)]
    return _in_shards(draw, mesh, stack, (*_COMMUNICATING, other))


def partly_manual(draw):
    w = draw.choice([(), ("m",), (None, "m"), (None, "m")])
    mesh = _mesh(draw, (2, 2))._replace(x=("d", "m"), w=w)
    tables = _MOVING, _MOVING, ["psum", "pmean", "pmax", "axis_index"], ops.ROWWISE
    return _in_shards(draw, mesh, [draw.shard(checks=0.85)], tables)


def nested_manual(draw):
    mesh = _mesh(draw, (2, 2))._replace(ambient=True)
    stack = draw.shard(("m",), checks=0.3), draw.shard(checks=0.85)
    return _in_shards(draw, mesh, stack, (*_COMMUNICATING[1:4], ["psum", "pmean"]), late_fuse=0.8)


def rows_on_devices(draw):
    """A `vmap` inside a `shard_map`, or outside it and over an axis of the mesh."""
    shared = ["reordered", "bounded"]
    tables = shared, shared, ops.ROWWISE, draw.choice([ops.COLLECTIVES, ops.CUSTOM])
    if draw.chance(0.25):
        stack = draw.shard(checks=0.85, idle=("m",)), draw.vmap()._replace(spmd_axis_name="m")
        return _in_shards(draw, _mesh(draw, (2, 2)), stack, tables)
    rows, shard = draw.vmap("rows" if draw.chance(0.2) else None), draw.shard(checks=0.85)
    if draw.chance(0.6):
        rows, shard = rows._replace(over=("x", "flags")), shard._replace(own=("flags", "params"))
    stack = rows, shard
    return _in_shards(draw, _mesh(draw, (2,)), stack, tables, late_fuse=0.3)


def sharded(draw):
    """Automatic, explicit and mixed meshes, with no `shard_map`."""
    mesh = Mesh(draw.choice([(2,), (4,), (2, 2), (2, 2)]), x=("d",))
    mesh = mesh._replace(explicit=draw.choice([(), (), mesh.names, mesh.names, ("d",)]))
    if "m" in mesh.names and "m" not in mesh.explicit:
        mesh = mesh._replace(w=draw.choice([("m",), (None, "m")]))
    rowwise = [name for name in ops.ROWWISE if name != "flat"]
    tables = [rowwise] if mesh.explicit else [*PLAIN, ops.CUSTOM, ops.RANDOM]
    kind = draw.choice(["SelectToCond", "TileRows", "TileRows", "Recompute", "block"])
    layers = draw.work(tables)
    if kind in ("SelectToCond", "block"):
        layers = (draw.wrapped([BLOCKS if kind == "block" else KEEPING_GATES], layers),)
    stack = [draw.derivative()]
    if kind != "block":
        if mesh.explicit and draw.chance(0.7):
            stack += [Pending(), draw.fuse(draw.forced(kind))]
        else:
            stack.insert(draw.chance(0.8), draw.fuse(draw.forced(kind)))
    return draw.on_mesh(layers, tuple(stack), mesh)


def sharded_regions(draw):
    mesh = Mesh(draw.choice([(2,), (4,), (2, 2), (2, 2)]), x=("d",), ambient=draw.chance(0.5))
    tables = [ops.WIDE, ops.WIDE, ops.WIDE, ["dropped_pairs", "outer"]]
    if draw.chance(0.3):
        mesh = mesh._replace(explicit=draw.choice([mesh.names, ("d",)]), ambient=True)
        tables = [["outer"]]
    if "m" in mesh.names and "m" not in mesh.explicit:
        mesh = mesh._replace(
            w=draw.choice([("m",), (None, "m")]), x=draw.choice([("d",), ("d", "m")])
        )
    layers = Layer("dense"), draw.layer(tables, [CALLS, LOOPS])
    passes = [*[draw.forced("Recompute")] * draw.chance(0.3), draw.forced("TileRegions")]
    return draw.on_mesh(layers, (draw.derivative(), draw.fuse(*passes)), mesh)


def across_shard_maps(draw):
    """The gradient is taken outside the `shard_map`."""
    mesh = _mesh(draw, (2,), (2, 2))
    layers = draw.work([ops.WIDE, ops.ROWWISE, ops.COLLECTIVES], [CALLS, LOOPS])
    passes = draw.forced("Recompute"), draw.forced(draw.choice(["TileRegions", "SegmentLoops"]))
    shard = draw.shard(draw.choice([mesh.names, ("d",)]))
    stack = shard, *[Squared()] * draw.chance(0.5), Grad(draw.chance(0.3)), draw.fuse(*passes)
    return draw.on_mesh(layers, stack, mesh)


def reductions(draw):
    how = Accumulate(
        loop=draw.choice(["scan", "scan", "none", "nested", "while"]),
        reduction=draw.choice(["psum", "pmean", "implicit"]),
        terms=draw.some(0, 2, lambda: draw.name(updates.LINEAR_TERMS, updates.TERMS)),
        total=draw.name(["add", "subtract"], ["add"], updates.TOTALS),
        from_zero=draw.chance(0.85),
        has_penalty=draw.chance(0.25),
    )
    # Without the check `grad` inserts no reduction.
    shard = Shard(check_vma=how.reduction == "implicit" or draw.chance(0.5))
    layers = draw.work([ops.ROWWISE, ops.ROWWISE, ops.COLLECTIVES])
    passes = [jaxfuse.CoalesceCollectives(draw.choice([1024, 64]))]
    if draw.chance(0.25):
        layers = (Layer(draw.name(KEEPING_GATES), draw.randrange(FROM_DATA[0]), layers),)
        shard = shard._replace(own=() if how.loop == "while" else ("flags",))
        passes.insert(draw.chance(0.5), SKIP)
    return draw.on_mesh(layers, (how, shard, draw.fuse(*passes)), Mesh((2,), x=("d",)))


def merged_sums(draw):
    """Accumulation without `shard_map`."""
    any_term = sorted(updates.TERMS.keys() - {"scaled"})
    how = Accumulate(
        loop=draw.choice(["scan", "scan", "nested", "while"]),
        reduction="implicit",
        terms=draw.some(
            0, 2, lambda: draw.name(updates.LINEAR_TERMS, updates.LINEAR_TERMS, any_term)
        ),
        total=draw.name(["add", "subtract"], ["add"], updates.TOTALS),
        from_zero=draw.chance(0.85),
        has_penalty=draw.chance(0.25),
    )
    mesh = Mesh(draw.choice([(2,), (4,), (2, 2)]), x=("d",), ambient=draw.chance(0.5))
    if "m" in mesh.names:
        mesh = mesh._replace(w=draw.choice([("m",), (None, "m")]))
    layers = draw.work([*PLAIN, ops.LOOKUPS, ops.CONVOLUTIONS], [CALLS, LOOPS, ["stacked"]])
    return draw.on_mesh(layers, (how, draw.fuse(jaxfuse.CoalesceCollectives(1024))), mesh)


# Each family's share of a run, against the others'.
_SHARES = {
    **{gates: 50, derivatives: 18, special_values: 25, keys: 20, named_axes: 22, blocks: 32},
    **{tiles: 35, regions: 28, ties: 50, long_loops: 12, recomputation: 8, several: 10},
    **{masks: 45, scatters: 95, repeats: 45, stacks: 50, chained_updates: 110, buffers: 95},
    **{ensembles: 60, defaults: 4, kernels: 78, convolutions: 3},
    **{manual: 10, partly_manual: 7, nested_manual: 8, rows_on_devices: 16},
    **{sharded: 7, sharded_regions: 7, across_shard_maps: 7},
    **{reductions: 36, merged_sums: 26, cancelling_sums: 85},
    **{masked_rows: 130, sharded_masks: 10, products: 110},
    **{donating: 40, built_steps: 20, held_arrays: 12},
}
FAMILIES = {family.__name__: family for family in _SHARES}


def case_at(seed, number, families=()):
    """The family and the case that have this number in a run of `families`, or of all."""
    draw = Draw(f"{seed} {number}")
    chosen = [FAMILIES[name] for name in families or FAMILIES]
    [family] = draw.choices(chosen, [_SHARES[each] for each in chosen])
    while isinstance(case := family(draw), Program) and is_beyond_jax(case):
        pass
    return family.__name__, case
