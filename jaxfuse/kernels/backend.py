"""What a back end supplies: block sizes, memory accesses, and the launch itself."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
from jax.experimental import pallas as pl

from jaxfuse.kernels.group import Shape

Ref = Any
Body = Callable[[jax.Array, Sequence[Ref], Sequence[Ref]], None]


@dataclasses.dataclass(frozen=True)
class Launch:
    """A kernel over flat buffers.

    Attributes:
        name: The kernel's name in profiles.
        body: Takes the program's index, the inputs' refs and the outputs' refs.
        programs: The size of the grid.
        outputs: The outputs' types.
        aliases: For each input that is overwritten, the output that takes its buffer.
    """

    name: str
    body: Body
    programs: int
    outputs: Sequence[jax.ShapeDtypeStruct]
    aliases: Mapping[int, int]


@dataclasses.dataclass(frozen=True)
class Backend(abc.ABC):
    """A way to run a `Launch`.

    Attributes:
        interpret: Whether the body runs as plain JAX, on any device.
        device_kind: The GPU to compile for, which need not be present.
        capability: Its compute capability. Code for a newer one can abort the compiler.
    """

    interpret: bool
    device_kind: str | None = None
    capability: str = "9.0"

    title: ClassVar[str]
    lacks: ClassVar[frozenset[str]]
    exportable: ClassVar[bool]  # Whether `jax.export` accepts its custom call.

    @abc.abstractmethod
    def can_broadcast(self, shape: Shape, operand_shape: Shape) -> bool:
        """Whether `load_broadcast` can read such an operand where it lies."""

    @abc.abstractmethod
    def widths(self, shape: Shape, broadcast_shapes: Sequence[Shape]) -> Sequence[int]:
        """The sizes of block for a leaf with these broadcast operands, widest first."""

    @abc.abstractmethod
    def block_shape(self, width: int) -> Shape:
        """The shape of the values that a program of this width computes on."""

    @abc.abstractmethod
    def load(self, ref: Ref, start: jax.Array, width: int) -> jax.Array:
        """A block of `ref`, with anything in the places past its end."""

    @abc.abstractmethod
    def load_broadcast(
        self, ref: Ref, start: jax.Array, width: int, shape: Shape, operand_shape: Shape
    ) -> jax.Array:
        """A block of `ref` as if it were broadcast to `shape`, or a scalar that fills the block."""

    @abc.abstractmethod
    def finish_loads(self) -> None:
        """Keeps the stores that follow from overtaking another thread's loads."""

    @abc.abstractmethod
    def store(self, ref: Ref, start: jax.Array, block: jax.Array) -> None:
        """Writes the part of `block` that lies within `ref`."""

    @abc.abstractmethod
    def sum(self, block: jax.Array, start: jax.Array, size: int) -> jax.Array:
        """The sum of the part of `block` that lies within a leaf of this size."""

    @abc.abstractmethod
    def run(self, launch: Launch, inputs: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """Launches the kernel."""


def pallas_call(launch: Launch, inputs: Sequence[jax.Array], **options: Any) -> Sequence[jax.Array]:
    """Runs `launch` through `pl.pallas_call`."""

    def kernel(*refs: Ref) -> None:
        input_refs, output_refs = list(refs[: len(inputs)]), refs[len(inputs) :]
        for source, target in launch.aliases.items():
            input_refs[source] = output_refs[target]
        launch.body(pl.program_id(0), input_refs, output_refs)

    return pl.pallas_call(
        kernel,
        out_shape=list(launch.outputs),
        grid=(launch.programs,),
        input_output_aliases=dict(launch.aliases),
        name=launch.name,
        **options,
    )(*inputs)
