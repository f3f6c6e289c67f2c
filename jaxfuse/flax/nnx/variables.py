"""Reading and writing many Variables at once.

`Variable.set_raw_value` checks the trace level twice, which on a small model takes longer than the
step. Outside any trace there is nothing to check, so values move by the pickle protocol instead.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import repeat
from operator import itemgetter, setitem
from typing import Any

from flax import nnx

Pickled = dict[str, Any]


def _pickled_keys() -> tuple[str, str] | None:
    """Where a Variable's pickled state has its value and its metadata, if it has them as they are."""
    probe = nnx.Variable(marker := object(), hijax=False, ref=False)
    state = probe.__getstate__()
    if not isinstance(state, dict):
        return None
    values = [key for key, each in state.items() if each is marker]
    metadata = [key for key, each in state.items() if each == probe.get_metadata()]
    return (values[0], metadata[0]) if values and metadata else None


_KEYS = _pickled_keys()
_VALUE, _METADATA = _KEYS or ("", "")


def is_plain(leaf: Any) -> bool:
    """Whether `leaf` is a Variable that the functions below can serve."""
    return bool(_KEYS) and isinstance(leaf, nnx.Variable) and not (leaf.ref or leaf.hijax)


def read(variables: Sequence[nnx.Variable]) -> list[Pickled]:
    return list(map(nnx.Variable.__getstate__, variables))


def values_of(states: Sequence[Pickled]) -> list[Any]:
    return list(map(itemgetter(_VALUE), states))


def metadata_of(states: Sequence[Pickled]) -> list[dict[str, Any]]:
    return list(map(itemgetter(_METADATA), states))


def write(variables: Sequence[nnx.Variable], states: list[Pickled], values: Iterable[Any]) -> None:
    """Gives `variables` new values, and leaves the rest as `read` found it in `states`."""
    # A deque of no length runs an iterator to its end in C.
    deque(map(setitem, states, repeat(_VALUE), values), maxlen=0)
    deque(map(nnx.Variable.__setstate__, variables, states), maxlen=0)
