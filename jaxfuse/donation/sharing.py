"""Finding arguments that share a buffer, before a call donates it.

The runtime refuses such a call. On one device it does so cleanly, and the call can be repeated with
a copy. On several, the devices that saw no fault may use their buffers up, or wait for ever.
"""

import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Sharding

from jaxfuse import _jax
from jaxfuse._jax.dispatch import Program

# For each leaf, whether it shares a buffer. Empty if none does.
Pattern = tuple[bool, ...]


class SharedBuffers:
    """What one function has learned of its arguments' buffers. It keeps no array alive.

    Reading every buffer's address costs more than a call. But a step's results have buffers of their
    own, so only an array from elsewhere, with the type of a donated one, gives cause to read any.
    """

    def __init__(self) -> None:
        # Of what is donated on several devices. While there are none, identities alone are compared.
        self.shard_types: set[Hashable] = set()
        self._closed_over: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._distinct: dict[int, weakref.ref[Any]] = {}

    def watch(
        self, program: Program, shardings: Sequence[Sharding | None], several_devices: bool
    ) -> None:
        """Takes note of a program that is about to run for the first time."""
        constants = _by_identity(_jax.closed_over(program.jaxpr))
        self._closed_over.update({i: ref() for i, ref in constants.items()})
        self._distinct = {}
        for aval, sharding, given in zip(program.jaxpr.in_avals, shardings, program.donated):
            if given and several_devices:
                shapes = aval.shape, sharding.shard_shape(aval.shape) if sharding else aval.shape
                self.shard_types.update((shape, aval.dtype) for shape in shapes)

    def pattern(self, leaves: Sequence[Any]) -> Pattern:
        """Which of a call's leaves share a buffer, as far as must be known before the call."""
        shared: set[int] = set()
        if len(set(map(id, leaves))) < len(leaves):
            counts = Counter(map(id, leaves))
            shared = {id(x) for x in leaves if counts[id(x)] > 1 and isinstance(x, jax.Array)}
        if self.shard_types:
            shared |= self._on_one_buffer(leaves)
        return tuple(id(leaf) in shared for leaf in leaves) if shared else ()

    def returned(self, result: Any) -> None:
        """Takes note of what a call on several devices returned."""
        self._distinct.update(_by_identity(jax.tree.leaves(result)))

    def separated(self, leaves: Sequence[Any], donated: Sequence[bool]) -> list[Any]:
        """`leaves`, with a copy for each donated array whose buffer the call also gets otherwise."""
        kept = [leaf for leaf, given in zip(leaves, donated) if not given]
        seen = set().union(*map(_addresses, (*kept, *self._closed_over.values())))
        distinct = list(leaves)
        for index, leaf in enumerate(leaves):
            if donated[index]:
                own = _addresses(leaf)
                if own & seen:
                    distinct[index] = jnp.copy(leaf)
                seen |= own
        return distinct

    def _on_one_buffer(self, leaves: Sequence[Any]) -> set[int]:
        """The identities of the arrays among `leaves` that share a buffer with another."""
        known, distinct, strangers = self._distinct, {}, []
        for leaf in leaves:
            if (ref := known.get(id(leaf))) and ref() is leaf:
                distinct[id(leaf)] = ref
            elif _has_buffers(leaf):
                strangers.append(leaf)
        distinct |= _by_identity(strangers)
        shared: set[int] = set()
        if suspect := self.shard_types.intersection(map(_shard_type, strangers)):
            once = {id(leaf): leaf for leaf in leaves}.values()
            arrays = filter(_has_buffers, (*once, *self._closed_over.values()))
            shared = _overlapping(each for each in arrays if _shard_type(each) in suspect)
        self._distinct = {i: ref for i, ref in distinct.items() if i not in shared}
        return shared


def _by_identity(arrays: Iterable[Any]) -> dict[int, weakref.ref[Any]]:
    """Leaves out the kinds of array that allow no weak reference, such as partial sums."""
    return {id(array): weakref.ref(array) for array in arrays if type(array).__weakrefoffset__}


def _overlapping(arrays: Iterable[jax.Array]) -> set[int]:
    addresses = [(id(array), _addresses(array)) for array in arrays]
    counts = Counter(address for _, own in addresses for address in own)
    return {i for i, own in addresses if any(counts[address] > 1 for address in own)}


def _has_buffers(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.Ref | jax.core.Tracer)
    return is_array and not leaf.is_deleted()


def _shard_type(array: jax.Array) -> Hashable:
    return array.sharding.shard_shape(array.shape), array.dtype


def _addresses(leaf: Any) -> set[int]:
    if not _has_buffers(leaf):
        return set()
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = _jax.key_buffer(leaf)
    return {shard.data.unsafe_buffer_pointer() for shard in leaf.addressable_shards}
