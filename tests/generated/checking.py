"""Compares one generated program with its reference: `jax.jit`, or `lax.cond` for a block."""

import contextlib
import dataclasses
import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
from interpreter import interpreted

import jaxfuse
from generated.operations import COLLECTIVES, CONVOLUTIONS, EFFECTS, SPECIAL
from generated.ties import TIES
from generated.transformations import Fuse, Scan, Shard, Vmap
from generated.wrappers import BLOCKS, BRANCHING, GATES, LOOPS, ROW_MASKS
from jaxfuse.context import estimate_in
from jaxfuse.tolerance import first_difference, jitter

FLAGS = list(itertools.product([True, False], repeat=2))
_JITTERS = 4
_FAST_LAYOUT = "b01f_01io->b01f"


class Rejected(Exception):
    """The reference itself fails, so the program proves nothing."""


@dataclasses.dataclass(frozen=True, eq=False)
class Watched:
    """Notes whether a pass changes the program, and shows it the device where `grad` hides it."""

    inner: jaxfuse.Pass
    changed: set
    devices: tuple | None

    def run(self, jaxpr, context):
        context = dataclasses.replace(context, devices=context.devices or self.devices)
        result = self.inner.run(jaxpr, context)
        if result is not jaxpr:
            self.changed.add(getattr(self.inner, "title", type(self.inner).__name__))
            assert estimate_in(context, result, {}).seconds >= 0  # It must take any program.
        return result


class _Runnable:
    """One form of a program. It is traced and compiled once, for all settings of the flags."""

    def __init__(self, program, wrapped, effects):
        self.program, self.effects, self.has_donated = program, effects, False
        self.function = program.around(wrapped)
        with self._checker():
            self.traced = self.function.trace(self._arguments(program.inputs(FLAGS[0])))

    def __call__(self, inputs):
        self.effects.clear()
        if self.program.compiled:
            with self._checker():
                arguments = self._arguments(inputs)
                results = jax.device_get(self.function(arguments))
            self.has_donated |= any(leaf.is_deleted() for leaf in arguments.params.values())
        else:
            results = interpreted(self.traced, rounds_apart=self.program.has(TIES))(inputs)
        jax.effects_barrier()
        return results, sorted(self.effects) if self.program.mesh else list(self.effects)

    def layouts(self):
        return set(re.findall(r"dim_labels=([\w>-]+)", self.traced.lower().compile().as_text()))

    def _arguments(self, inputs):
        return self.program.placed(inputs) if self.program.compiled else inputs

    def _checker(self):
        return jax.debug_key_reuse(True) if self.program.checks_keys else contextlib.nullcontext()


class _Comparison:
    def __init__(self, program, in_reference):
        self.program, self.in_reference = program, in_reference
        self.effects, self.changed, self._references = [], set(), {}
        self._step = functools.cache(lambda variant: program.step(variant, self._record))
        # Where devices disagree, the gradient of a plain `cond` may itself hang.
        block_variant = "where" if program.may_diverge else "cond"
        self.variant = block_variant if program.has(BLOCKS) else "plain"

    def _record(self, tag, value, live=True):
        def record(_, live):
            self.effects.extend([tag] if live else [])

        jax.debug.callback(record, value, live, ordered=not self.program.mesh)

    def subject(self):
        program, step = self.program, self._step("plain")
        if not program.each(Fuse):
            return _Runnable(program, jax.jit(step), self.effects)
        [fuse] = program.each(Fuse)
        devices = None if program.mesh else (jax.devices("cpu")[0],)
        passes = [Watched(each, self.changed, devices) for each in fuse.passes]
        fused = jaxfuse.fuse(step, passes=passes, donate=fuse.donate, strict=True)
        return _Runnable(program, fused, self.effects)

    def reference(self, variant=None):
        variant = variant or self.variant
        if variant not in self._references:
            with self._blaming_the_reference():
                jitted = jax.jit(self._step(variant))
                self._references[variant] = _Runnable(self.program, jitted, self.effects)
        return self._references[variant]

    def expected(self, inputs, variant=None):
        reference = self.reference(variant)
        with self._blaming_the_reference():
            return reference(inputs)

    @contextlib.contextmanager
    def _blaming_the_reference(self):
        self.in_reference(True)
        try:
            yield
        except Exception as error:
            raise Rejected(f"{type(error).__name__}: {error}") from error
        finally:
            self.in_reference(False)

    def compare(self, subject, inputs):
        expected, expected_effects = self.expected(inputs)
        actual, effects = subject(inputs)
        if difference := self._difference(actual, expected, inputs):
            raise AssertionError(f"with the flags {inputs.flags}, {difference}")
        # A `where` can't hide the effects of a skipped block's rules, nor show those of its rows.
        uncounted = self.program.each(Vmap) or self.program.has(EFFECTS.keys() - {"effect"})
        assert effects == expected_effects or (self.variant == "where" and uncounted), (
            f"with the flags {inputs.flags}, the effects are {effects}, not {expected_effects}"
        )

    def _difference(self, actual, expected, inputs):
        """Each further reference costs a trace or a run, so it waits until there is a mismatch."""
        pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected))
        if all(np.asarray(got).tobytes() == np.asarray(wanted).tobytes() for got, wanted in pairs):
            return None
        difference = functools.partial(_first_difference, self.program.dtype, inputs.params, actual)
        if not (first := difference(expected)):
            return None
        for variant in self._variants():
            wanted = self.expected(inputs, variant)[0]
            target = (
                jax.tree.map(_vanished, actual, expected, wanted) if variant == "spared" else wanted
            )
            for seed in range(_JITTERS):
                moved = self.expected(_jittered(inputs, self.program.dtype, seed), variant)[0]
                noise = jax.tree.map(_moved_alike, target, wanted, moved)
                if not difference(target, noise):
                    return None
        return first

    def _variants(self):
        yield self.variant
        if self.variant == "plain" and self.program.has(SPECIAL) and self.program.has(GATES):
            yield "spared"
        # With a batched predicate a `cond` batches the key, which changes what these two draw.
        # And a block that communicates is documented to have the gradient of a `where`.
        # A batched `cond` also lets the gradient of a quantized operand reach rows that skip it.
        packed = {name for name in BLOCKS if "packed" in name}
        batched = self.program.key.endswith("rbg") or self.program.has({*COLLECTIVES, *packed})
        if self.variant == "cond" and batched:
            yield "where"
        if self.variant != "plain" and self.program.has(COLLECTIVES):
            yield "open"


def _vanished(actual, expected, spared):
    """`expected`, without each NaN or Inf that came only from discarded work and has vanished."""
    stays = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.where(stays, expected, spared)


def _moved_alike(target, wanted, moved):
    with np.errstate(all="ignore"):
        return target + (moved - wanted)


def _jittered(inputs, dtype, seed):
    narrow = jax.tree.map(lambda leaf: np.asarray(leaf, jnp.dtype(dtype)), inputs[:2])
    like = lambda moved, leaf: np.asarray(moved, np.float32) if np.ndim(leaf) else leaf
    params, x = jax.tree.map(like, jitter(narrow, seed), inputs[:2])
    return inputs._replace(params=params, x=x)


def _first_difference(dtype, params, actual, expected, jittered=None):
    def old(path, leaf):
        names = [getattr(entry, "key", None) for entry in path]
        return np.broadcast_to(params[names[-1]], np.shape(leaf)) if "state" in names else None

    def narrowed(path, leaf):
        """A result is only as precise as the narrowest type on its way."""
        start = old(path, leaf)
        return np.asarray(leaf if start is None else leaf - start).astype(jnp.dtype(dtype))

    if dtype != "float32":
        with np.errstate(all="ignore"):
            trees = jax.tree.map_with_path(narrowed, (actual, expected, jittered))
        return first_difference(*trees)
    trees = jax.tree.map(np.asarray, (actual, expected, jittered))
    return first_difference(*trees, before=jax.tree.map_with_path(old, expected))


def _types(runnable):
    return [(a.shape, a.dtype, a.weak_type) for a in runnable.traced.jaxpr.out_avals]


def _is_documented_refusal(program, error):
    """A block may refuse to communicate under a predicate that isn't proved to be uniform."""
    unproved = program.may_diverge or not all(shard.check_vma for shard in program.each(Shard))
    unproved = unproved or any(vmap.axis_name for vmap in program.each(Vmap))
    clear = re.search("pred differs between the devices|nothing proves that pred", str(error))
    return program.has(BLOCKS) and unproved and isinstance(error, ValueError) and clear


def check(program, in_reference=lambda running: None):
    """Raises if the program differs from its reference. Returns the tags that a tally counts.

    `in_reference(True)` is called before the reference runs, so that a crash can be put down to it.
    """
    comparison = _Comparison(program, in_reference)
    with program.entered():
        try:
            subject = comparison.subject()
        except Exception as error:
            comparison.reference()
            if _is_documented_refusal(program, error):
                return {"refused"}
            raise
        tags = comparison.changed | ({"conditional_block"} if program.has(BLOCKS) else set())
        if not tags:
            return {"unchanged"}
        types, wanted = _types(subject), _types(comparison.reference())
        assert types == wanted, f"the types are {types}, not {wanted}"
        reads_flags = program.has(GATES | BLOCKS | BRANCHING | ROW_MASKS) or program.mesh
        for flags in FLAGS if reads_flags else FLAGS[1:2]:
            comparison.compare(subject, program.inputs(flags))
        if program.compiled and program.has(CONVOLUTIONS) and not program.mesh:
            _check_layouts(comparison, subject)
    may_donate = any(fuse.donate for fuse in program.each(Fuse))
    assert may_donate or not subject.has_donated, "an array was lost"
    how = ["compiled" if program.compiled else "interpreted", *["on a mesh"] * bool(program.mesh)]
    return {"checked", *how, *tags, *["donation"] * subject.has_donated}


def _check_layouts(comparison, subject):
    """A CPU is fast in one layout, which XLA chooses by itself only outside loops and branches."""
    program = comparison.program
    if not (program.has(LOOPS | BRANCHING) or program.each(Scan)):
        flat = comparison.reference("open" if program.has(BLOCKS) else "plain")
        slow = subject.layouts() - flat.layouts() - {_FAST_LAYOUT}
        assert not slow, f"convolutions in the layouts {sorted(slow)}"
