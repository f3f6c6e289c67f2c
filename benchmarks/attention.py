"""The targets of attention: hidden blocks skipped on a CPU, and a kernel on H100s."""

import dataclasses
import functools
import re
import time

import jax
import jax.numpy as jnp

import jaxfuse
from benchmarks import workloads
from benchmarks.against_experts import GIB, full_size, peak_and_sent
from benchmarks.experts import llm, masked
from benchmarks.measure import compared, entrant, figures, fuse, h100s, jit, timed
from benchmarks.targets import BENCHMARKS, benchmark, memory
from jaxfuse.analysis.attention import attentions
from jaxfuse.cost.compiled import peak_bytes
from jaxfuse.cost.target import H100
from jaxfuse.cost.traffic import bytes_sent
from jaxfuse.ir import Graph
from jaxfuse.kernels.attention import tracing_for
from jaxfuse.planner.plan import flattened
from jaxfuse.transforms.attention.joining import with_forward_beside_backward


def against_hand(build):
    step, *args = build()
    ours, by_hand = fuse(step), jit(build(by_hand=True)[0])
    yield timed(
        entrant(by_hand, *args), entrant(ours, *args), "<= 1.2x", 7, 1, "ms, to that by hand"
    )
    yield timed(entrant(jit(step), *args), entrant(ours, *args), ">= 1x", 2, 1)
    yield from memory(figures(jit(step), *args), figures(ours, *args), peak="<= 104")


BENCHMARKS["causal"] = functools.partial(against_hand, masked.banded)
BENCHMARKS["window"] = functools.partial(against_hand, functools.partial(masked.banded, window=512))
BENCHMARKS["packed"] = functools.partial(against_hand, masked.packed)


@dataclasses.dataclass(frozen=True)
class Flash(llm.Llama):
    """With Tokamax's kernel put in by hand. XLA doesn't partition one, so a `shard_map` does."""

    def attend(self, q, k, v):
        import tokamax

        kernel = functools.partial(
            tokamax.dot_product_attention, is_causal=True, implementation="mosaic"
        )
        specs = dict.fromkeys(["in_specs", "out_specs"], jax.P(self.data, None, self.tensor))
        return jax.shard_map(kernel, mesh=self.mesh, **specs, check_vma=False)(q, k, v)


def with_a_kernel(name, gib, limited=True, model=llm.Llama):
    step, *args = full_size(name, model)
    ours = fuse(step, memory_limit=int(gib * GIB) if limited else None)
    with tracing_for(jaxfuse.offline_devices("h100")[0]):
        traced = ours.trace(*args)
    compiled, (peak, sent) = traced.lower().compile(), peak_and_sent(name)
    yield compared("peak GiB", peak, peak_bytes(compiled) / GIB, f"<= {gib}")
    length = args[1]["tokens"].shape[-1]
    scores = re.findall(rf"(?:f32|bf16)\[(?:\d+,){{3,}}{length},{length}\]", compiled.as_text())
    yield compared("arrays of scores", 0, len(scores), "<= 0")
    if sent:
        yield compared("GiB sent", sent, bytes_sent(compiled.as_text()) / GIB, "<= 1x")


BENCHMARKS["h100_kernel_by_default"] = functools.partial(
    with_a_kernel, "long_attention", 28.5, False
)
for name, gib in {"long_attention": 20.8, "dpo": 23.2, "tensor_parallel": 4.3}.items():
    BENCHMARKS[f"h100_kernel_{name}"] = functools.partial(with_a_kernel, name, gib)
    BENCHMARKS[f"h100_own_kernel_{name}"] = functools.partial(with_a_kernel, name, gib, model=Flash)


def published_in_bfloat16():
    import transformers as t

    llama = {"hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 4}
    layers = {"num_hidden_layers": 2}
    return {
        "gpt2": (t.FlaxGPT2LMHeadModel, t.GPT2Config(n_layer=2, attn_pdrop=0), (4, 1024)),
        "llama": (t.FlaxLlamaForCausalLM, t.LlamaConfig(**llama, **layers), (2, 2048)),
        "bert": (
            t.FlaxBertForMaskedLM,
            t.BertConfig(attention_probs_dropout_prob=0, **layers),
            (8, 512),
        ),
        "vit": (t.FlaxViTForImageClassification, t.ViTConfig(**layers), (16, 3, 224, 224)),
    }


@benchmark
def h100_published_kernels():
    def results(kind, config, shape):
        model, is_text = kind(config, dtype=jnp.bfloat16, _do_init=False), len(shape) == 2
        params = jax.eval_shape(lambda: model.init_weights(jax.random.key(0), model.input_shape))

        def loss(params, x):
            inputs = (x, x > 0) if is_text else (x,)
            logits = model(*inputs, params=params, dropout_rng=jax.random.key(0), train=True).logits
            return jax.nn.logsumexp(logits.astype("float32"), -1).mean()

        batch = jax.ShapeDtypeStruct(shape, "int32" if is_text else "float32")
        step, *args = workloads.training(loss, params, batch)
        ours, args = fuse(step), tuple(workloads.place(args, h100s()))
        turns = ours._prepared_for(args).rewritten.turns
        kernels = sum(
            f.kind == "applied" and "attention" in f.message
            for turn in turns
            for f in turn.findings
        )
        yield compared("layers with a kernel", 2, kernels, ">= 2")
        yield from memory(figures(jit(step), *args), figures(ours, *args), peak="<= 1x")

    for name, each in published_in_bfloat16().items():
        yield from (result.of(name) for result in results(*each))


@benchmark
def finding_attention():
    step, *args = workloads.training(*workloads.language_model(256, 32, 2, 128, abstract=True))
    start = time.perf_counter()
    traced = jax.jit(step).trace(*args).jaxpr
    tracing, flat, start = time.perf_counter() - start, flattened(traced), time.perf_counter()
    matters = lambda shape: sum(n >= 64 for n in shape) > 1
    found = [*attentions(Graph(with_forward_beside_backward(flat, H100, matters)), {}, matters)]
    yield compared(
        "32 layers, ms: tracing, finding",
        1e3 * tracing,
        1e3 * (time.perf_counter() - start),
        "<= 0.5x",
    )
    yield compared(
        "layers found", 32, sum(not isinstance(each, Exception) for each in found), ">= 32"
    )
