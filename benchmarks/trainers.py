"""Published trainers' own loops, with only the decorator swapped."""

import dataclasses
import functools
import statistics
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxfuse
from benchmarks.measure import MIB, Result, compared, entrant, timed
from benchmarks.targets import AS_FAST, AS_SMALL, BENCHMARKS, benchmark
from jaxfuse.cost.compiled import peak_bytes
from jaxfuse.tolerance import first_difference

BATCH, LENGTH, STEPS = 2, 512, 4


def qwen3(lora, layers=2):
    """Qwen3-0.6B at its real width and vocabulary."""
    import qwix
    from flax import nnx
    from tunix.models.qwen3 import model as qwen

    config = dataclasses.replace(qwen.ModelConfig.qwen3_0p6b(), num_layers=layers)
    model = qwen.Qwen3(config, rngs=nnx.Rngs(0))
    if not lora:
        return model
    provider = qwix.LoraProvider(module_path=".*_proj", rank=16, alpha=16)
    return qwix.apply_lora_to_model(model, provider, **model.get_model_input(), rngs=nnx.Rngs(1))


def completions(length, seed):
    """The first half of each sequence is a prompt."""
    from tunix.sft import peft_trainer

    tokens = np.random.default_rng(seed).integers(1, 150_000, (BATCH, length), dtype=np.int32)
    mask = np.broadcast_to(np.arange(length) >= length // 2, tokens.shape)
    return peft_trainer.TrainingInput(
        input_tokens=jnp.asarray(tokens), input_mask=jnp.asarray(mask)
    )


def model_input(batch):
    from tunix.sft import utils

    present = batch.input_tokens != 0
    return {
        "input_tokens": batch.input_tokens,
        "input_mask": batch.input_mask,
        "positions": utils.build_positions_from_mask(present),
        "attention_mask": utils.make_causal_attn_mask(present),
    }


def fine_tuned(lora, decorator, lengths):
    """The seconds and the loss of each step of `PeftTrainer.train`, and the first step's peak."""
    from flax import nnx
    from tunix.sft import peft_trainer

    config = peft_trainer.TrainingConfig(eval_every_n_steps=10**6, max_steps=len(lengths))
    trainer = peft_trainer.PeftTrainer(qwen3(lora), optax.adamw(1e-4), config)
    trainer.with_gen_model_input_fn(model_input)
    with mock.patch.object(nnx, "jit", decorator):
        step, _ = trainer.jit_train_and_eval_step(cache_nnx_graph=False)
    seconds, losses, calls = [], [], []

    def watched(*args, **kwargs):
        start = time.perf_counter()
        losses.append(jax.block_until_ready(result := step(*args, **kwargs))[0])
        seconds.append(time.perf_counter() - start)
        calls.append(functools.partial(step.func.lower, *step.args, *args, **kwargs))
        return result

    watched.func = step.func
    trainer._jitted_train_step_fn = watched
    trainer.train([completions(length, seed) for seed, length in enumerate(lengths)])
    return seconds, losses, peak_bytes(calls[0]().compile())


def tunix(lora):
    from flax import nnx

    lengths = [LENGTH] * STEPS + [LENGTH - 64]
    plain = fine_tuned(lora, nnx.jit, lengths)
    fused = functools.partial(jaxfuse.flax.train_step, strict=True)
    default = fine_tuned(lora, fused, lengths)
    limited = fine_tuned(lora, functools.partial(fused, memory_limit=default[2]), lengths)
    for label, own in ("default", default), ("limit", limited):
        differs = int(bool(first_difference(own[1], plain[1])))
        steady = [statistics.median(each[0][1:STEPS]) for each in (plain, own)]
        results = [
            Result("losses that differ", 0, differs, differs, "<= 0"),
            Result("s a step (speed)", *steady, steady[0] / steady[1], AS_FAST),
            compared("peak MiB", plain[2] / MIB, own[2] / MIB, AS_SMALL),
        ]
        if own is limited:
            results.append(compared("first call, s", plain[0][0], own[0][0], "<= 2.5x"))
            results.append(compared("a nearby length, s", plain[0][-1], own[0][-1], "<= 1.5x"))
        yield from (each.of(label) for each in results)


BENCHMARKS["trainer_tunix"] = functools.partial(tunix, lora=False)
BENCHMARKS["trainer_tunix_lora"] = functools.partial(tunix, lora=True)


@benchmark
def trainer_rejax():
    """Rejax's PPO is one function: rollouts, shuffled epochs and evaluation."""
    from rejax import PPO

    sizes = {"num_envs": 256, "num_steps": 128, "num_minibatches": 16, "num_epochs": 2}
    network = {"hidden_layer_sizes": (256, 256)}
    algorithm = PPO.create(
        env="Breakout-MinAtar",
        total_timesteps=32768,
        eval_freq=32768,
        agent_kwargs=network,
        **sizes,
    )
    train = lambda key: algorithm.train(key)[0].actor_ts.params
    key = jax.random.key(0)
    steps = [
        wrap(train).lower(key).compile()
        for wrap in (jax.jit, functools.partial(jaxfuse.fuse, strict=True))
    ]
    differs = int(bool(first_difference(*(each(key) for each in steps))))
    yield Result("weights that differ", 0, differs, differs, "<= 0")
    yield compared("peak MiB", *(peak_bytes(each) / MIB for each in steps), AS_SMALL)
    yield timed(*(entrant(lambda _, f=each: f(key), ()) for each in steps), AS_FAST, 3, 1)
