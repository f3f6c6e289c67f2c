"""The random choices that families are made of."""

import dataclasses
import functools
import random
import re

import jax

import jaxfuse
from generated import operations as ops
from generated import updates, wrappers
from generated.forced import Recompute, ShortSegments, SkipAsOnAGpu, TinyRegions
from generated.program import LOSSES, Program
from generated.scope import PICKS
from generated.transformations import Fuse, Grad, Scan, Shard, Vmap
from generated.updates import Train
from generated.wrappers import Layer

SKIP = jaxfuse.SelectToCond("always")
# Tables of operations. A program draws from a few, so that those meet often.
PLAIN = ops.ROWWISE, ops.ROWWISE, ops.INDEXING, ops.MIXING, ops.MASKED
UNUSUAL = ops.CUSTOM, ops.CUSTOM, ops.RANDOM, ops.EFFECTS, ops.GUARDED, ops.CONVOLUTIONS


@functools.cache
def key_implementations():
    """JAX lists them only in this error."""
    try:
        jax.random.key(0, impl="")
    except ValueError as error:
        return sorted(re.findall(r'"(\w+)"', str(error)))


class Draw(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def name(self, *tables):
        return self.choice(list(self.choice(tables)))

    def some(self, least, most, make):
        return tuple(make() for _ in range(self.randint(least, most)))

    def pick(self):
        return self.randrange(PICKS if self.chance(0.6) else 2)

    def layer(self, tables, around=()):
        if around and self.chance(0.2):
            return self.wrapped(around, (self.layer(tables),))
        return Layer(self.name(*tables), self.pick())

    def wrapped(self, around, inner):
        return Layer(self.name(*around), self.pick(), inner)

    def work(self, tables, around=()):
        """A product with weights, and one or two other layers."""
        product = self.choice(["dense", "dense", "bounded"])
        layers = [Layer(product, self.randrange(2)), self.layer(tables, around)]
        layers += [self.layer(tables)] * self.chance(0.15)
        self.shuffle(layers)
        return tuple(layers)

    def in_context(self, core, tables, around):
        if around and self.chance(0.15):
            core = (self.wrapped(around, core),)
        before, after = ((self.layer(tables),) * self.chance(0.2) for _ in range(2))
        return (*before, *core, *after)

    def gated(self, gates, tables, around):
        gate = self.wrapped([gates], self.work(tables, around))
        return self.in_context((gate,), tables, around)

    def tables(self):
        return self.choice(PLAIN), self.choice(UNUSUAL), self.choice(PLAIN + UNUSUAL)

    def vmap(self, name=None):
        over = self.choice([("x",), ("flags",), ("x", "flags"), ("x", "flags")])
        over += self.choice([()] * 6 + [("key",), ("params",)])
        return Vmap(over if "x" in over or not name else ("x", *over), name)

    def train(self, least=0, without=()):
        names = [name for name in updates.TRANSFORMS if name not in without]
        finishes = [name for name in updates.FINISHES if name not in without]
        transforms = self.some(least, max(least, 1), lambda: self.choice(names))
        return Train(transforms, self.name(["plain"], finishes))

    def derivative(self):
        return self.train() if self.chance(0.2) else Grad(self.chance(0.5))

    def stack(self, *required, grad=0.75, vmap=0.25, scan=0.06):
        """The required transformations in their order, with others anywhere among them."""
        stack = list(required)
        odds = (grad, self.derivative), (grad / 40, Grad), (vmap, self.vmap), (vmap / 10, self.vmap)
        for probability, make in (*odds, (scan, lambda: Scan(self.vmap().over))):
            if self.chance(probability):
                stack.insert(self.randint(0, len(stack)), make())
        return tuple(stack)

    def forced(self, name):
        return {
            "SelectToCond": lambda: SKIP,
            "TileRows": lambda: jaxfuse.TileRows(self.randint(2, 4)),
            "ChainUpdates": lambda: jaxfuse.ChainUpdates(self.choice(["early", "after_backward"])),
            "ReleaseBuffers": lambda: jaxfuse.ReleaseBuffers("always"),
            "SafeWhere": jaxfuse.SafeWhere,
            "FoldScatters": lambda: jaxfuse.FoldScatters("always"),
            "BatchRepeats": lambda: jaxfuse.BatchRepeats("always"),
            "SinkIntoLoops": lambda: jaxfuse.SinkIntoLoops("always"),
            "SimplifyProducts": lambda: jaxfuse.SimplifyProducts("always"),
            "SkipMasked": lambda: self.choice([jaxfuse.SkipMasked("always"), SkipAsOnAGpu()]),
            "Recompute": lambda: Recompute(*self.choice([(), (8,), (256, 0.5)])),
            "TileRegions": lambda: TinyRegions(
                self.choice([(0,), (0,), (1,), (0, 1)]), self.choice([8, 40, 100])
            ),
            "SegmentLoops": lambda: ShortSegments(self.randint(1, 2)),
        }[name]()

    def fuse(self, *passes):
        return Fuse(passes, donate=self.chance(0.5))

    def program(self, layers, stack, **fields):
        program = Program(layers, stack, self.name(["sum"], LOSSES))
        drawn = {
            "special": self.choice(["nan", "inf", "-inf"]),
            "rows": self.choice([5, 5, 4, 6]),
            "compiled": self.chance(0.005),
        }
        if program.has(ops.RANDOM):
            drawn["key"] = self.name(["raw", "rbg", "unsafe_rbg"], key_implementations())
            drawn["checks_keys"] = self.chance(0.5)
        # Packing rounds, so it would magnify the noise of a narrow type.
        packs = program.has([name for name in wrappers.WRAPPERS if "packed" in name])
        if self.chance(0.05) and not packs and program.loss != "tiny":
            drawn["dtype"] = self.choice(["bfloat16", "float16"])
        elif self.chance(0.3):
            drawn["weak_scalar"] = True
        return dataclasses.replace(program, **drawn | fields)

    def on_mesh(self, layers, stack, mesh):
        fields = {"rows": 8, "dtype": "float32", "weak_scalar": False, "checks_keys": False}
        return self.program(layers, stack, mesh=mesh, compiled=True, **fields)

    def shard(self, axes=("d",), checks=0.7, **fields):
        own = tuple(name for name in ("flags", "params") if self.chance(0.65))
        return Shard(axes, self.chance(checks), own, **fields)
