"""The back ends, from a description written by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import needs_mosaic, needs_triton

from jaxfuse.kernels import blocks, operations
from jaxfuse.kernels.build import build
from jaxfuse.kernels.generate import run_group
from jaxfuse.kernels.group import Apply, Constant, Formula, Group, Leaf, Load, Operand
from jaxfuse.kernels.mosaic import Mosaic
from jaxfuse.kernels.triton import Triton

F32, BF16, I32, BOOL = map(np.dtype, ("float32", jnp.bfloat16, "int32", "bool"))
H100 = "NVIDIA H100 80GB HBM3"
TRITON = pytest.param(Triton, marks=needs_triton)

# new = x * rate + y; the results are new and new > 0.5, and new is summed.
AXPY = Formula(
    steps=(
        Load(0, F32),
        Load(1, F32),
        Apply("mul", (0, 1), (), F32),
        Load(2, BF16),
        Apply("convert_element_type", (3,), (), F32),
        Apply("add", (2, 4), (), F32),
        Constant(np.float32(0.5).tobytes(), F32),
        Apply("gt", (5, 6), (), BOOL),
    ),
    results=(5, 7),
    sums=(5,),
)
# The shapes of x and y: no full block, every width at once, and broadcasts of each kind.
SHAPES = [((), ()), ((1154,), (1154,)), ((2, 128), (1, 128)), ((2, 128), (2, 1))]
SHAPES += [((2, 3, 5), (2, 1, 5))]


def axpy(shapes):
    rng = np.random.default_rng(0)
    arguments, leaves, expected = [np.float32(0.25)], [], []
    for shape, y_shape in shapes:
        x, y = rng.random(shape).astype(F32), rng.random(y_shape).astype(BF16)
        at = len(arguments)
        operands = Operand(at, shape), Operand(0, (1,) * len(shape)), Operand(at + 1, y_shape)
        leaves.append(Leaf(shape, operands, (at, None)))
        arguments += [x, y]
        new = x * arguments[0] + y.astype(F32)
        expected += [new, new > 0.5, new.sum()]
    return Group(AXPY, tuple(leaves)), arguments, expected


def check(group, backend, arguments, expected):
    outputs = jax.jit(functools.partial(run_group, group, backend))(*arguments)
    for got, want in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, strict=True)


def types(arguments):
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments]


@pytest.mark.parametrize("backend", [Mosaic, TRITON])
def test_interpreted(backend):
    group, arguments, expected = axpy(SHAPES)
    check(group, backend(interpret=True), arguments, expected)


@needs_mosaic
def test_the_real_mosaic_launch_under_mosaics_own_interpreter(monkeypatch):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    interpreted = functools.partial(plgpu.kernel, interpret=plgpu.InterpretGPUParams())
    monkeypatch.setattr(plgpu, "kernel", interpreted)
    group, arguments, expected = axpy(SHAPES[1:3])
    check(group, Mosaic(interpret=False), arguments, expected)


@pytest.mark.parametrize("backend", [pytest.param(Mosaic, marks=needs_mosaic), TRITON])
def test_lowers_for_cuda(backend):
    group, arguments, _ = axpy(SHAPES)
    assert group.name in str(build(group, backend(False, H100), *types(arguments)))


@pytest.mark.parametrize("size", [1, 127, 128, 1024, 1025, 3333])
def test_blocks_without_overhang_cover_each_element_once(size):
    covered = [
        element
        for span in blocks.spans([size], [(1024, 128, 1)])
        for element in range(span.start, span.start + len(span.programs) * span.width)
    ]
    assert covered == list(range(size))


EDGES = np.array([np.nan, np.inf, -np.inf, 0, 1, -1.5, 300.7, 2.0**31, -3e9], F32)


@pytest.mark.parametrize("name", ["max", "min", "ne", "sign", "is_finite", "logistic"])
def test_rules_agree_with_xla_at_the_edges(name):
    operands = np.meshgrid(EDGES, EDGES)[: 2 if name in ("max", "min", "ne") else 1]
    expected = getattr(jax.lax, name)(*operands)
    got = jax.jit(lambda *xs: operations.apply(name, xs, (), expected.dtype))(*operands)
    np.testing.assert_allclose(got, expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32", "uint32"])
def test_conversions_saturate_as_in_xla(dtype):
    got = jax.jit(lambda x: operations.convert(x, np.dtype(dtype)))(EDGES)
    np.testing.assert_array_equal(got, jnp.asarray(EDGES).astype(dtype), strict=True)


def test_names_depend_on_the_description_alone():
    assert axpy(SHAPES)[0].name == axpy(SHAPES)[0].name != axpy(SHAPES[::-1])[0].name
    assert axpy(SHAPES)[0].name.startswith("jaxfuse_mul_convert_element_type_add_gt_x5_")
