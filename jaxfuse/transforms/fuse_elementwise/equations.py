"""Which equations a kernel can hold, and the formula that some of them make."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxfuse import _jax
from jaxfuse._jax import Atom
from jaxfuse.ir import Graph, bodies, is_array, primitives, size
from jaxfuse.kernels import operations
from jaxfuse.kernels.group import Apply, Constant, Formula, Load, Shape, Step


def is_elementwise(eqn: JaxprEqn, lacking: Collection[str]) -> bool:
    """Whether a back end that lacks those operations can compute `eqn` element by element."""
    name, atoms = eqn.primitive.name, (*eqn.invars, *eqn.outvars)
    if len(eqn.outvars) != 1 or eqn.effects or name in lacking:
        return False
    if name not in primitives.ELEMENTWISE and name not in primitives.CUSTOM_DERIVATIVES:
        return False
    if not all(is_array(atom) and atom.aval.dtype in operations.DTYPES for atom in atoms):
        return False
    if not _is_plain(eqn):
        return False
    if name in primitives.CUSTOM_DERIVATIVES:
        # Such as `relu`. Its derivative survives, since a kernel is differentiated as `eqn` is.
        [body] = bodies(eqn)
        shapes = (), eqn.outvars[0].aval.shape
        return (
            not (body.consts or _has_array_literal(body.jaxpr.outvars))
            and all(atom.aval.shape in shapes for atom in eqn.invars)
            and all(is_elementwise(each, lacking) or _fills(each, shapes) for each in body.eqns)
        )
    if eqn.params.get("accuracy") is not None or eqn.params.get("out_dtype") is not None:
        return False
    return operations.accepts(name, [atom.aval.dtype for atom in eqn.invars])


def _is_plain(eqn: JaxprEqn) -> bool:
    return _jax.is_plain(eqn) and not _has_array_literal(eqn.invars)


def _has_array_literal(atoms: Sequence[Atom]) -> bool:
    """A kernel's constants are scalars. With simplified jaxpr constants, a literal may not be."""
    return any(isinstance(atom, Literal) and size(atom) > 1 for atom in atoms)


def _fills(eqn: JaxprEqn, shapes: Collection[Shape]) -> bool:
    """Whether `eqn` broadcasts a scalar to one of `shapes`."""
    return (
        eqn.primitive.name == "broadcast_in_dim"
        and eqn.invars[0].aval.shape == ()
        and eqn.invars[0].aval.dtype in operations.DTYPES
        and eqn.outvars[0].aval.shape in shapes
    )


def is_total(eqn: JaxprEqn) -> bool:
    """Whether `eqn` sums all the elements of an array of floats."""
    return (
        eqn.primitive.name == "reduce_sum"
        and eqn.outvars[0].aval.shape == ()
        and eqn.outvars[0].aval.dtype in operations.DTYPES
        and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating)
        and _is_plain(eqn)
    )


def _is_view(eqn: JaxprEqn) -> bool:
    """Whether a kernel does better to read the equation's operand than its result."""
    name = eqn.primitive.name
    if name not in ("broadcast_in_dim", "convert_element_type", "pvary") or len(eqn.invars) != 1:
        return False
    source, result = eqn.invars[0], eqn.outvars[0]
    if source.aval.dtype != result.aval.dtype or not _is_plain(eqn):
        return False
    dims = list(eqn.params.get("broadcast_dimensions", ()))
    return size(source) == 1 or (size(source) < size(result) and dims == sorted(dims))


@dataclasses.dataclass(frozen=True)
class Translation:
    """Some equations as a formula.

    Attributes:
        formula: What they compute.
        operands: What it loads, each with a shape that broadcasts to the results'.
        results: The variables that it writes.
        sums: The variables that its sums supply.
        views: The positions of the broadcasts that it reads through.
    """

    formula: Formula
    operands: tuple[tuple[Var, Shape], ...]
    results: tuple[Var, ...]
    sums: tuple[Var, ...]
    views: tuple[int, ...]


def translate(
    graph: Graph, positions: Sequence[int], shape: Shape, chained: Collection[int]
) -> Translation:
    """`positions` are in order, and are elementwise equations of this shape or their totals.

    `chained` are the equations of all chains. What they read may never leave its kernel.
    """
    steps: list[Step] = []
    loads: dict[tuple[Var, Shape], int] = {}
    computed: dict[Var, int] = {}
    totals: dict[Var, int] = {}
    views: list[int] = []

    def add(step: Step) -> int:
        steps.append(step)
        return len(steps) - 1

    def read(atom: Atom, values: dict[Var, int]) -> int:
        if isinstance(atom, Var) and atom in values:
            return values[atom]
        seen = atom.aval.shape or (1,) * len(shape)
        for position in _views_behind(graph, atom):
            if position in chained:
                break
            views.append(position)
            atom, seen = _source_of(graph.eqns[position], seen)
        dtype = atom.aval.dtype
        if isinstance(atom, Literal):
            return add(Constant(np.asarray(atom.val).astype(dtype).tobytes(), dtype))
        if (atom, seen) not in loads:
            loads[atom, seen] = add(Load(len(loads), dtype))
        return loads[atom, seen]

    def compute(eqn: JaxprEqn, values: dict[Var, int]) -> None:
        inputs = tuple(read(atom, values) for atom in eqn.invars)
        name, [result] = eqn.primitive.name, eqn.outvars
        if name in primitives.CUSTOM_DERIVATIVES:
            [body] = bodies(eqn)
            inner = dict(zip(body.jaxpr.invars, inputs, strict=True))
            for each in body.eqns:
                compute(each, inner)
            values[result] = read(body.jaxpr.outvars[0], inner)
        elif name == "broadcast_in_dim":
            values[result] = inputs[0]
        else:
            params = (eqn.params["y"],) if name == "integer_pow" else ()
            values[result] = add(Apply(name, inputs, params, result.aval.dtype))

    for position in positions:
        eqn = graph.eqns[position]
        if eqn.primitive.name == "reduce_sum":
            totals[eqn.outvars[0]] = read(eqn.invars[0], computed)
        else:
            compute(eqn, computed)
    results = tuple(var for var in graph.outputs_of(positions) if var in computed)
    formula = Formula(tuple(steps), tuple(computed[var] for var in results), tuple(totals.values()))
    return Translation(formula, tuple(loads), results, tuple(totals), tuple(views))


def _views_behind(graph: Graph, atom: Atom) -> Iterator[int]:
    while (position := graph.producer_of(atom)) is not None and _is_view(graph.eqns[position]):
        yield position
        atom = graph.eqns[position].invars[0]


def _source_of(view: JaxprEqn, seen: Shape) -> tuple[Atom, Shape]:
    """The view's operand, and the shape that it is seen with if the result is seen with `seen`."""
    [source] = view.invars
    dims = view.params.get("broadcast_dimensions", ())
    own = dict(zip(dims, source.aval.shape))
    # The result's dimensions longer than 1 are those of `seen`, in the same order.
    lengths = iter(own.get(d, 1) for d, n in enumerate(view.outvars[0].aval.shape) if n > 1)
    return source, tuple(next(lengths) if n > 1 else 1 for n in seen)
