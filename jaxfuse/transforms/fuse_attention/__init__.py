"""`FuseAttention`: two products with a softmax between them become one kernel, and so does their gradient.

s = where causal (q @ k.T * scale) -inf         out, residuals = kernel[is_causal] q k v
out = softmax s @ v                       ->    ...
dq, dk, dv = ...                                dq, dk, dv = backward kernel residuals d_out
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax
from jax.extend.core import ClosedJaxpr

from jaxfuse.analysis.attention import Attention
from jaxfuse.analysis.attention.scores import NotAttention
from jaxfuse.context import Context
from jaxfuse.kernels.agreement import NoAnswer
from jaxfuse.kernels.attention import TITLES, Trial, installed, tracing_for
from jaxfuse.kernels.trials import Unusable, first_line, require
from jaxfuse.transforms.actions import Action
from jaxfuse.transforms.attention import Implementation, replace_attention
from jaxfuse.transforms.fuse_attention.calling import Caller

# A kernel works on blocks of about this many queries and keys.
_SHORTEST = 64
_INSTALL = 'Tokamax is not installed: pip install "jaxfuse[attention]"'


@dataclasses.dataclass(frozen=True)
class CallKernels(Action):
    backend: str
    interpret: bool
    forced: bool

    name, hint, needs_tools = (
        "the attention kernel",
        'FuseAttention("always") calls it anyway',
        True,
    )

    def apply(self, jaxpr: ClosedJaxpr, context: Context) -> ClosedJaxpr:
        implement = functools.partial(self._implement, context.devices or jax.devices())
        return replace_attention(jaxpr, context, implement, self._matters)

    def _matters(self, shape: Sequence[int]) -> bool:
        return sum(n >= (2 if self.forced else _SHORTEST) for n in shape) > 1

    def _implement(
        self, devices: Sequence[jax.Device], attention: Attention, shards: int
    ) -> Implementation | None:
        if not self._matters(attention.lengths):
            return None
        backends, caller = (
            installed(self.backend),
            Caller.of(attention, allows_any_type=self.interpret),
        )
        faults = [_INSTALL] * (self.backend != "cudnn" and "mosaic" not in backends)
        own = next((d for d in devices if d.process_index == jax.process_index()), devices[0])
        for backend in backends:
            call = dataclasses.replace(caller.call, backend=backend, interpret=self.interpret)
            trial = Trial.of(call, *caller.kernel_types)
            try:
                require(TITLES[backend], trial, devices)
            except (Unusable, NoAnswer) as fault:
                faults.append(str(fault))
                continue
            chosen = dataclasses.replace(caller, call=call)
            message = f"attention and any gradient run as {TITLES[backend]}{_describe(chosen)}"
            tracing = functools.partial(_tracing, own, attention)
            seen = (sum(call.window) + 1) / attention.lengths[1] if call.window else 1
            share = min(seen, 0.5 if call.is_causal else 1)
            return Implementation(chosen.attend, chosen.extras, message, chosen.key, tracing, share)
        raise NotAttention("; ".join(faults), attention.eqn)


@contextlib.contextmanager
def _tracing(device: jax.Device, attention: Attention) -> Iterator[None]:
    try:
        with tracing_for(device):
            yield
    except (NotImplementedError, ValueError) as error:
        raise NotAttention(
            f"the kernel refuses its sizes ({first_line(error)})", attention.eqn
        ) from error


def _describe(caller: Caller) -> str:
    call = caller.call
    parts = [
        *["causal"] * call.is_causal,
        *["a window"] * bool(call.window),
        *["a cap"] * bool(call.cap),
    ]
    parts += [name if name == "lengths" else f"a {name}" for name in call.extras]
    return f", with {', '.join(parts)}" if parts else ""
