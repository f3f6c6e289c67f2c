"""Runs a jaxpr one primitive at a time, mostly in NumPy. That is far cheaper than compiling it."""

import jax
import numpy as np
from jax.extend.core import Var

from jaxfuse import compat
from jaxfuse.graph import bodies, is_array, primitives


def _broadcast(x, shape, broadcast_dimensions, **_):
    sizes = dict(zip(broadcast_dimensions, x.shape))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _dot(left, right, dimension_numbers, **_):
    contracted, batch = dimension_numbers
    first, second = [*range(left.ndim)], [*range(left.ndim, left.ndim + right.ndim)]
    for own, other in (*zip(*contracted), *zip(*batch)):
        second[other] = own
    free = [label for label in first + second if (label in first) != (label in second)]
    return np.einsum(left, first, right, second, [*batch[0], *free])


_UFUNCS = {
    **{name: getattr(np, name) for name in ("add", "cos", "exp", "log", "sin", "sqrt", "tanh")},
    **dict.fromkeys(("convert_element_type", "copy", "stop_gradient"), np.asarray),
    **{"add_any": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "gt": np.greater, "square": np.square},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert, "max": np.maximum},
    "div": lambda x, y: x / y,
    "rsqrt": lambda x: x**-0.5,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
}
_IN_NUMPY = {
    **{name: lambda *args, _rule=rule, **_: _rule(*args) for name, rule in _UFUNCS.items()},
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *args, dimension: np.concatenate(args, dimension),
    "dot_general": _dot,
    "integer_pow": lambda x, y: x**y,
    "reduce_max": lambda x, axes, **_: x.max(tuple(axes)),
    "reduce_sum": lambda x, axes, **_: x.sum(tuple(axes)),
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": lambda x, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
}


def interpreted(traced):
    def run(*args):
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
        while evaluate(eqn.params["cond_jaxpr"], args[:tested] + carry)[0]:
            carry = evaluate(eqn.params["body_jaxpr"], args[tested:fixed] + carry)
        return carry
    if name == "cond":
        return evaluate(bodies(eqn)[int(args[0])], args[1:])
    if name in primitives.CALLS:
        return evaluate(bodies(eqn)[0], args)
    if name == "optimization_barrier":
        return args
    if name not in _IN_NUMPY or not all(map(is_array, (*eqn.invars, *eqn.outvars))):
        return compat.bind(eqn, args)
    arrays = [np.asarray(arg, atom.aval.dtype) for arg, atom in zip(args, eqn.invars)]
    widened = [x.astype(np.float32) if x.dtype.name.endswith("float16") else x for x in arrays]
    with np.errstate(all="ignore"):
        return [np.asarray(_IN_NUMPY[name](*widened, **eqn.params), eqn.outvars[0].aval.dtype)]


def _scan(eqn, args):
    consts, carried = compat.scan_counts(eqn)
    carry, stacks = args[consts : consts + carried], args[consts + carried :]
    results = [np.zeros(var.aval.shape, var.aval.dtype) for var in eqn.outvars[carried:]]
    for trip in range(eqn.params["length"])[:: -1 if eqn.params["reverse"] else 1]:
        rows = [np.asarray(stack)[trip] for stack in stacks]
        outputs = evaluate(bodies(eqn)[0], [*args[:consts], *carry, *rows])
        carry = outputs[:carried]
        for result, row in zip(results, outputs[carried:]):
            result[trip] = row
    return [*carry, *results]
