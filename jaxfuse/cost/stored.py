"""Which values XLA:GPU surely keeps in memory, whatever it fuses around them.

`fusion` guesses for every value. A kernel of ours that reads a value which XLA would have fused away
adds a launch, so for that only what is sure counts.
"""

import math
from collections.abc import Collection

from jax.extend.core import JaxprEqn, Var

from jaxfuse.ir import Form, Graph, form_of, primitives, size

# XLA gives each temporary at least this many bytes.
ALIGNMENT = 256
# XLA gives a sum a launch of its own if it is this long and has this many results, and else fuses it
# with its reader. A very long one is split in two, and the second part needs a wider result.
_LONG_SUM, _LEAST_RESULTS = 256, 8
_SPLIT_SUM, _LEAST_RESULTS_IF_SPLIT = 4096, 128


def is_surely_stored(graph: Graph, var: Var, stored_inputs: Collection[Var]) -> bool:
    if not (eqn := graph.maker(source := graph.origin(var, _keeps_the_elements))):
        return isinstance(source, Var) and source in stored_inputs
    sends = eqn.primitive.name in primitives.EQUALIZERS | {"reduce_scatter"}
    runs_apart = form_of(eqn) in (Form.COND, Form.SCAN, Form.WHILE)
    return sends or runs_apart or _is_long_reduction(eqn)


def _keeps_the_elements(eqn: JaxprEqn) -> bool:
    """Whether the result is the operand's buffer, seen in another shape."""
    name = eqn.primitive.name
    if name == "reshape":
        return eqn.params["dimensions"] is None
    views = "broadcast_in_dim", "pvary", "reduce_sum", "squeeze"
    return name in views and size(eqn.invars[0]) == size(eqn.outvars[0])


def _is_long_reduction(eqn: JaxprEqn) -> bool:
    """Over leading or trailing dimensions. Others may become an ordinary loop."""
    if eqn.primitive.name != "reduce_sum":
        return False
    shape, axes = eqn.invars[0].aval.shape, eqn.params["axes"]
    reduced = [axis in axes for axis, length in enumerate(shape) if length > 1]
    at_one_end = reduced in (sorted(reduced), sorted(reduced, reverse=True))
    length = math.prod(shape[axis] for axis in axes)
    least_results = _LEAST_RESULTS if length <= _SPLIT_SUM else _LEAST_RESULTS_IF_SPLIT
    return at_one_end and length >= _LONG_SUM and size(eqn.outvars[0]) >= least_results
