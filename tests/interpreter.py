"""Runs a jaxpr one primitive at a time, mostly in NumPy. That is far cheaper than compiling it."""

import contextlib
import contextvars
import functools

import jax
import numpy as np
from jax.extend.core import Var

from jaxfuse import _jax
from jaxfuse.ir import Form, bodies, form_of

_HALVES = {np.dtype(jax.numpy.bfloat16), np.dtype(np.float16)}
# A number for each product that has run, while they round apart.
_products = contextvars.ContextVar("products", default=None)


def _broadcast(x, shape, broadcast_dimensions, **_):
    sizes, result = dict(zip(broadcast_dimensions, x.shape)), np.empty(shape, x.dtype)
    result[...] = x.reshape([sizes.get(axis, 1) for axis in range(len(shape))])
    return result


def _select(which, *cases):
    if which.dtype == bool and len(cases) == 2:
        return np.where(which, cases[1], cases[0])
    return np.choose(which.astype(int), cases)


def _dynamic_window(x, sizes, starts):
    starts = [min(max(int(i), 0), whole - size) for i, whole, size in zip(starts, x.shape, sizes)]
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes))


def _dynamic_update_slice(x, update, *starts):
    result = x.copy()
    result[_dynamic_window(x, update.shape, starts)] = update
    return result


def _pad(x, value, padding_config):
    spans = [max((size - 1) * (gap + 1) + 1, 0) for size, (*_, gap) in zip(x.shape, padding_config)]
    places, sizes, kept = [], [], []
    for span, (low, high, gap) in zip(spans, padding_config):
        places.append(slice(max(low, 0), max(low, 0) + span, gap + 1))
        sizes.append(max(low, 0) + span + max(high, 0))
        kept.append(slice(max(-low, 0), sizes[-1] + min(high, 0)))
    result = np.full(sizes, value, x.dtype)
    result[tuple(places)] = x
    return result[tuple(kept)]


def _convolution(x, kernel, *, window_strides, padding, lhs_dilation, rhs_dilation, **params):
    x_order, kernel_order, result_order = params["dimension_numbers"]
    x, kernel = x.transpose(x_order), kernel.transpose(kernel_order)
    edges = [(*sides, gap - 1) for sides, gap in zip(padding, lhs_dilation)]
    x = _pad(x, 0, [(0, 0, 0)] * 2 + edges)
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel.shape[2:], rhs_dilation)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, tuple(range(2, x.ndim)))
    windows = windows[(..., *(slice(None, None, n) for n in (*window_strides, *rhs_dilation)))]
    by_batch, by_feature = params["batch_group_count"], params["feature_group_count"]
    groups = np.split(windows, by_batch) if by_batch > 1 else np.split(windows, by_feature, 1)
    summed = (1, *range(x.ndim, windows.ndim)), range(1, kernel.ndim)
    parts = [np.tensordot(*pair, summed) for pair in zip(groups, np.split(kernel, len(groups)))]
    return np.moveaxis(np.concatenate(parts, -1), -1, 1).transpose(np.argsort(result_order))


def _iota(dtype, shape, dimension, **_):
    return _broadcast(np.arange(shape[dimension]), shape, (dimension,))


def _dot(left, right, dimension_numbers, **_):
    contracted, batch = dimension_numbers
    first, second = [*range(left.ndim)], [*range(left.ndim, left.ndim + right.ndim)]
    for own, other in (*zip(*contracted), *zip(*batch)):
        second[other] = own
    free = [label for label in first + second if (label in first) != (label in second)]
    return np.einsum(left, first, right, second, [*batch[0], *free])


_UFUNCS = {
    **{name: getattr(np, name) for name in ("add", "cos", "exp", "log", "sin", "sqrt", "tanh")},
    **{"abs": np.abs, "is_finite": np.isfinite, "min": np.minimum, "xor": np.bitwise_xor},
    **{"ge": np.greater_equal, "le": np.less_equal, "rem": np.fmod, "sign": np.sign},
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    **dict.fromkeys(("convert_element_type", "copy", "stop_gradient"), np.asarray),
    **dict.fromkeys(("from_edtype", "to_edtype"), np.asarray),
    **{"add_any": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "gt": np.greater, "square": np.square},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert, "max": np.maximum},
    "div": lambda x, y: x / y,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: x**-0.5,
    "select_n": _select,
}
_IN_NUMPY = {
    **{name: lambda *args, _rule=rule, **_: _rule(*args) for name, rule in _UFUNCS.items()},
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *args, dimension: np.concatenate(args, dimension),
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "pad": _pad,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
    "dynamic_slice": lambda x, *starts, slice_sizes: x[_dynamic_window(x, slice_sizes, starts)],
    "dynamic_update_slice": _dynamic_update_slice,
    "iota": _iota,
    "integer_pow": lambda x, y: x**y,
    "reduce_max": lambda x, axes, **_: x.max(tuple(axes)),
    "reduce_min": lambda x, axes, **_: x.min(tuple(axes)),
    "reduce_sum": lambda x, axes, **_: x.sum(tuple(axes)),
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": lambda x, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "stack": lambda *args, axis: np.stack(args, axis),
    "transpose": lambda x, permutation: x.transpose(permutation),
}


@contextlib.contextmanager
def _numbering_products(apart):
    token = _products.set({} if apart else None)
    try:
        yield
    finally:
        _products.reset(token)


def _rounded_its_own_way(eqn, left, right):
    """Rounds up or down by the equation and the value, as kernels of other shapes would differ."""
    exact = _dot(left.astype(np.float64), right.astype(np.float64), **eqn.params)
    nearest = np.asarray(exact, np.float32)
    other = np.nextafter(nearest, np.float32(np.sign(exact - nearest) * np.inf))
    number = _products.get().setdefault(eqn, len(_products.get()))
    mixed = (nearest.view(np.uint32) + np.uint32(40503 * number)) * np.uint32(2654435761)
    return np.where((mixed >> 20 & 1 == 1) & np.isfinite(other), other, nearest)


def interpreted(traced, rounds_apart=False):
    """With `rounds_apart`, two copies of a product differ in their last bits unless they are exact."""

    def run(*args):
        with np.errstate(all="ignore"), _numbering_products(rounds_apart):
            results = evaluate(traced.jaxpr, jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(traced.out_info), results)

    return run


def evaluate(closed, args):
    jaxpr = closed.jaxpr
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *args), strict=True))
    read = lambda atom: values[atom] if isinstance(atom, Var) else atom.val
    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, _apply(eqn, [*map(read, eqn.invars)]), strict=True))
    return [*map(read, jaxpr.outvars)]


def _apply(eqn, args):
    name = eqn.primitive.name
    if name == "scan":
        return _scan(eqn, args)
    if name == "while":
        tested, fixed = eqn.params["cond_nconsts"], len(args) - len(eqn.outvars)
        carry = args[fixed:]
        while np.any(goes := evaluate(eqn.params["cond_jaxpr"], args[:tested] + carry)[0]):
            new = evaluate(eqn.params["body_jaxpr"], args[tested:fixed] + carry)
            carry = [_by_row(goes, *pair) for pair in zip(new, carry)] if np.ndim(goes) else new
        return carry
    if name == "cond":
        return evaluate(bodies(eqn)[int(args[0])], args[1:])
    if form_of(eqn) in (Form.CALL, Form.CHECKPOINT, Form.CUSTOM_DERIVATIVE):
        return evaluate(bodies(eqn)[0], args)
    if name == "custom_vmap_call":
        return evaluate(eqn.params["call"], args)
    if name == "optimization_barrier":
        return args
    dtypes = [_numpy_dtype(atom) for atom in (*eqn.invars, *eqn.outvars)]
    if name not in _IN_NUMPY or any(dtype is None for dtype in dtypes):
        return _jax.bind(eqn, args)
    arrays = map(np.asarray, args, dtypes)
    widened = [x.astype(np.float32) if x.dtype in _HALVES else x for x in arrays]
    if name == "dot_general" and _products.get() is not None and dtypes[-1] == np.float32:
        return [_rounded_its_own_way(eqn, *widened)]
    results = _IN_NUMPY[name](*widened, **eqn.params)
    results = results if eqn.primitive.multiple_results else [results]
    return [np.asarray(result, dtypes[-1]) for result in results]


def _by_row(goes, new, old):
    """Under `vmap`, each row of a loop stops by itself."""
    return np.where(*map(np.transpose, (goes, new, old))).T


def _numpy_dtype(atom):
    """`None` for what stays with JAX, as a key or a ref does."""
    return _physical(atom.aval.dtype) if type(atom.aval) is _jax.ShapedArray else None


@functools.cache
def _physical(dtype):
    if isinstance(dtype, np.dtype):
        return None if dtype == jax.dtypes.float0 else dtype
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return None
    return dtype._rules.physical_element_aval(dtype).dtype


def _scan(eqn, args):
    consts, carried = _jax.scan_counts(eqn)
    carry, stacks = args[consts : consts + carried], args[consts + carried :]
    operands = zip(stacks, eqn.invars[consts + carried :])
    stacks = [s if _numpy_dtype(atom) is None else np.asarray(s) for s, atom in operands]
    rows, order = [], -1 if eqn.params["reverse"] else 1
    for trip in range(eqn.params["length"])[::order]:
        outputs = evaluate(bodies(eqn)[0], [*args[:consts], *carry, *(s[trip] for s in stacks)])
        carry = outputs[:carried]
        rows.append(outputs[carried:])
    results = enumerate(eqn.outvars[carried:])
    return [*carry, *(_stacked([row[i] for row in rows[::order]], var) for i, var in results)]


def _stacked(rows, var):
    if jax.dtypes.issubdtype(var.aval.dtype, jax.dtypes.prng_key):
        return jax.numpy.stack(rows)
    return np.array(rows, _numpy_dtype(var)).reshape(var.aval.shape)
