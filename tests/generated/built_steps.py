"""Generated losses for `make_train_step`, whose step must be that of the whole batch."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from interpreter import interpreted

import jaxfuse
from generated.meshes import Mesh
from jaxfuse.tolerance import first_difference

EXAMPLES, WIDTH = 16, 4
SGD = optax.sgd(1.0)

# Each takes the predictions and the batch, and gives a value for each example.
ERRORS = {
    "squared": lambda h, b: ((h - b["x"]) ** 2).sum(1),
    "labelled": lambda h, b: optax.softmax_cross_entropy_with_integer_labels(h, b["label"]),
    "by_token": lambda h, b: (jnp.cos(h) * b["tokens"]).sum(1),
}
MIXING_ERRORS = {
    "contrastive": lambda h, b: -jnp.diag(jax.nn.log_softmax(h @ b["x"].T)),
    "batch_norm": lambda h, b: (jnp.sin(h - h.mean(0)) * b["x"]).sum(1),
    "neighbours": lambda h, b: (h * jnp.roll(h, 1, 0)).sum(1),
}
# Each takes those values and the batch.
LOSSES = {
    "mean": lambda e, b: e.mean(),
    "sum": lambda e, b: e.sum(),
    "over_length": lambda e, b: e.sum() / len(e),
    "masked": lambda e, b: (e * b["mask"]).sum() / b["mask"].sum(),
    "mean_where": lambda e, b: e.mean(where=b["mask"] > 0),
    "over_tokens": lambda e, b: e.sum() / jnp.maximum(b["tokens"].sum(), 1),
    "normalised_weights": lambda e, b: (e * (b["mask"] / b["mask"].sum())).sum(),
    "root_mean": lambda e, b: jnp.sqrt((e * e).mean()),
}
MIXING_LOSSES = {
    "variance": lambda e, b: e.var(),
    "worst": lambda e, b: e.max(),
    "softest": lambda e, b: jax.nn.logsumexp(e),
}
AUX = {
    "count": lambda e, b: (b["label"] > 0).sum(),
    "weight": lambda e, b: b["mask"].sum(),
    "accuracy": lambda e, b: ((b["label"] == 1) * b["mask"]).sum() / b["mask"].sum(),
    "largest": lambda e, b: e.max(),
    "least_label": lambda e, b: b["label"].min(),
    "any": lambda e, b: (b["mask"] == 0).any(),
    "each": lambda e, b: e,
    "each_by_column": lambda e, b: (b["x"] * e[:, None]).T,
    "by_class": lambda e, b: jnp.zeros(WIDTH).at[b["label"]].add(e),
    "constant": lambda e, b: jnp.int32(3),
}


class Building(NamedTuple):
    errors: str
    losses: tuple[str, ...]
    aux: tuple[str, ...] = ()
    has_penalty: bool = False
    accumulate: int = 1
    mesh: Mesh | None = None
    shard_optimizer: bool = False

    @property
    def mixes_examples(self):
        return self.errors in MIXING_ERRORS or not MIXING_LOSSES.keys().isdisjoint(self.losses)

    def loss_fn(self, params, batch):
        errors = (ERRORS | MIXING_ERRORS)[self.errors](jnp.tanh(batch["x"] @ params["w"]), batch)
        loss = sum((LOSSES | MIXING_LOSSES)[name](errors, batch) for name in self.losses)
        if self.has_penalty:
            loss += 0.1 * (params["w"] ** 2).sum()
        return (loss, {name: AUX[name](errors, batch) for name in self.aux}) if self.aux else loss


def inputs():
    """The parameters, and a batch in which some microbatches have no weight."""
    rng = np.random.default_rng(0)
    draw = lambda *shape: rng.normal(size=shape).astype(np.float32)
    mask = np.float32([1, 1, 1, 1, 1, 0, 0, 0, 1, 1, 0, 0, 0, 0, 0, 1])
    batch = {
        "x": draw(EXAMPLES, WIDTH),
        "label": np.sort(rng.integers(WIDTH, size=EXAMPLES, dtype=np.int32)),
        "mask": mask,
        "tokens": mask[:, None] * (draw(EXAMPLES, WIDTH) > -0.5),
    }
    return {"w": draw(WIDTH, WIDTH) / 2}, batch


def check_built_step(case):
    """Returns whether the step was built. Only a loss that mixes examples may be refused."""
    params, batch = inputs()
    whole = jax.jit(jax.value_and_grad(case.loss_fn, has_aux=bool(case.aux)))
    value, grads = interpreted(whole.trace(params, batch))(params, batch)
    expected = dict(zip(("loss", "aux"), value)) if case.aux else {"loss": value}
    step = jaxfuse.flax.make_train_step(
        case.loss_fn,
        mesh=case.mesh and case.mesh.made(),
        accumulate=case.accumulate,
        shard_optimizer=case.shard_optimizer,
        has_aux=bool(case.aux),
        strict=True,
    )
    try:
        state, metrics = step(TrainState.create(apply_fn=None, params=params, tx=SGD), batch)
    except jaxfuse.JaxfuseError:
        if case.mixes_examples:
            return False
        raise
    moved = jax.tree.map(np.subtract, params, grads)
    results = jax.tree.map(np.asarray, ((state.params, metrics), (moved, expected)))
    difference = first_difference(*results, before=(params, None))
    assert difference is None, difference
    return True
