"""What can be said of a primitive. `primitives` says it of each."""

import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import Literal

from jax.extend.core import JaxprEqn

from jaxfuse.ir.axis_rules import AxisRule


class Kind(enum.Enum):
    """What a primitive does, besides what the jaxprs that it holds do."""

    # Its results depend on nothing but its operands and the device's place in the mesh.
    PURE = enum.auto()
    # Pure, but it exchanges values with other devices, or with other rows of a `vmap`.
    COLLECTIVE = enum.auto()
    # A run can be observed, or a second one gives other values. JAX may declare no effect for it.
    EFFECT = enum.auto()
    # It runs code that can't be read from here.
    FOREIGN = enum.auto()
    UNKNOWN = enum.auto()


class Form(enum.StrEnum):
    """How a primitive runs the jaxprs that it holds, if these are ordinary programs."""

    CALL = "call"
    CHECKPOINT = "checkpoint"
    CUSTOM_DERIVATIVE = "custom derivative"
    SHARD_MAP = "shard_map"
    COND = "cond"
    SCAN = "scan"
    WHILE = "while"


class Family(enum.Enum):
    """The sort of work that a primitive does, which decides what it costs and what it fuses with."""

    # Returns its operand's values unchanged.
    IDENTITY = enum.auto()
    # Elementwise, and cheap enough that XLA repeats it in each reader rather than store the result.
    ARITHMETIC = enum.auto()
    # Elementwise, and expensive.
    TRANSCENDENTAL = enum.auto()
    # Shows the same elements in another shape or order.
    RESHAPE = enum.auto()
    # Moves a value between devices, and leaves it as it is.
    PLACEMENT = enum.auto()
    # Makes a large array of a small one, or of nothing.
    BROADCAST = enum.auto()
    # Picks or joins elements, and computes none.
    INDEXING = enum.auto()
    # Overwrites part of its first operand.
    UPDATE = enum.auto()
    REDUCTION = enum.auto()
    # Reduces over a window that moves or grows.
    WINDOW = enum.auto()
    CONTRACTION = enum.auto()
    FACTORIZATION = enum.auto()
    # Takes n log n steps.
    SORT = enum.auto()
    # Makes random bits or keys from a key.
    DRAW = enum.auto()
    # Makes, copies or opens a key, and draws nothing.
    KEY = enum.auto()
    OTHER = enum.auto()


class Price(enum.Enum):
    """How much work an element takes. A device's record has a figure for each."""

    PLAIN = enum.auto()
    # A short polynomial, as `exp` or `tanh`.
    ELEMENTARY = enum.auto()
    # Several of those, as `erfc` or `pow`.
    COMPOUND = enum.auto()
    # A long series, or a call of the C library, as `lgamma` or `atan2`.
    SPECIAL = enum.auto()
    # A loop that runs until it converges, as `igamma`.
    ITERATED = enum.auto()
    DRAW = enum.auto()
    CUMULATIVE = enum.auto()
    SELECTION = enum.auto()
    # These two are for each doubling of the axis's length.
    SORT = enum.auto()
    FOURIER = enum.auto()


class Slope(enum.IntEnum):
    """What a change in the last bits of a float operand can do to a result."""

    # It may jump, or leave its domain, as a comparison or a root does.
    ANY = enum.auto()
    # It moves as little, but its derivative may jump.
    KINKED = enum.auto()
    SMOOTH = enum.auto()


@dataclasses.dataclass(frozen=True)
class Exchange:
    """What a collective does among the `n` devices of its axes.

    Attributes:
        sent: The bytes that each sends on a ring, for each byte of its operand.
        equalizes: Whether all end up with one value, unless it is given groups.
        groupwise: Whether it waits only for these devices. Otherwise it may wait for the whole mesh.
    """

    sent: Callable[[int], float]
    equalizes: bool = False
    groupwise: bool = False


@dataclasses.dataclass(frozen=True)
class Rule:
    """All that jaxfuse knows of a primitive. Each default is the cautious answer.

    Attributes:
        axes: Lists the dimensions that pass it unmixed. Without this it is never tiled or repeated.
        indexed: Lists those that it counts or indexes along. A tile of one must know where it starts.
        shape_param: The parameter that holds a shape, which shrinks with a tile, and whose that is.
        linear: The operands that it is linear in, taken together. If they are zero, so is the result.
        rounds: Whether it is linear only but for a rounding that the program asked for.
        bilinear: Whether it is linear in each of its first two operands alone.
        divides: Whether it is linear in its first operand alone, and infinite where the second is zero.
        keeps_zero: Whether it takes a zero first operand to zero. If it is `linear` this needn't be
            given, unless some parameters bring in other numbers.
        slope: Needn't be given if it is linear or bilinear.
        keeps_values: Whether each element of a result is an element of the first operand.
    """

    kind: Kind = Kind.PURE
    family: Family = Family.OTHER
    price: Price = Price.PLAIN
    form: Form | None = None
    exchange: Exchange | None = None
    axes: Callable[[JaxprEqn], Iterator[AxisRule]] | None = None
    indexed: Callable[[JaxprEqn], Iterator[AxisRule]] | None = None
    shape_param: tuple[str, Literal["operand", "result"]] | None = None
    linear: slice | None = None
    rounds: bool = False
    bilinear: bool = False
    divides: bool = False
    keeps_zero: Callable[[JaxprEqn], bool] | None = None
    slope: Slope = Slope.ANY
    keeps_values: bool = False
