"""Steps on images, as `workloads` has them for text: `(step, state, batch)`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.workloads import training


class ConvNet(nn.Module):
    """A residual network with group normalization, which treats each image on its own."""

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(32, (3, 3))(x)
        for width, stride in ((32, 1), (32, 1), (64, 2), (64, 1)):
            h = nn.Conv(width, (3, 3), stride)(nn.relu(nn.GroupNorm(8)(x)))
            h = nn.Conv(width, (3, 3))(nn.relu(nn.GroupNorm(8)(h)))
            x = h + (x if stride == 1 else nn.Conv(width, (1, 1), stride)(x))
        return nn.Dense(10)(nn.max_pool(x, (2, 2), (2, 2)).mean((1, 2)))


def convnet(batch=128, size=32):
    images = jax.random.normal(jax.random.key(0), (batch, size, size, 3))
    model = ConvNet()

    def loss(params, batch):
        logits = model.apply(params, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    params = jax.jit(model.init)(jax.random.key(1), images[:1])
    return training(loss, params, (images, jnp.arange(batch) % 10))


class TimedBlock(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x, time):
        h = nn.Conv(self.width, (3, 3))(nn.silu(nn.GroupNorm(8)(x)))
        h += nn.Dense(self.width)(nn.silu(time))[:, None, None]
        h = nn.Conv(self.width, (3, 3))(nn.silu(nn.GroupNorm(8)(h)))
        return h + (x if x.shape[-1] == self.width else nn.Conv(self.width, (1, 1))(x))


class UNet(nn.Module):
    """Strided convolutions on the way down, attention at the bottom, transposed ones on the way up."""

    widths: tuple[int, ...] = (32, 64)

    @nn.compact
    def __call__(self, x, times):
        angles = times[:, None] * jnp.geomspace(1, 1000, 16)
        time = nn.Dense(128)(jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1))
        channels, x, skips = x.shape[-1], nn.Conv(self.widths[0], (3, 3))(x), []
        for width in self.widths:
            skips.append(TimedBlock(width)(x, time))
            x = nn.Conv(width, (3, 3), 2)(skips[-1])
        pixels = nn.GroupNorm(8)(x).reshape(len(x), -1, x.shape[-1])
        x += nn.MultiHeadDotProductAttention(4)(pixels).reshape(x.shape)
        for width in reversed(self.widths):
            x = nn.ConvTranspose(width, (4, 4), (2, 2))(x)
            x = TimedBlock(width)(jnp.concatenate([x, skips.pop()], -1), time)
        return nn.Conv(channels, (3, 3))(nn.silu(nn.GroupNorm(8)(x)))


def unet(batch=64, size=32):
    """A diffusion step, which draws its times and its noise itself."""
    images = jax.random.normal(jax.random.key(0), (batch, size, size, 3))
    model = UNet()

    def loss(params, batch):
        images, (first, second) = batch[0], jax.random.split(batch[1])
        times, noise = (
            jax.random.uniform(first, len(images)),
            jax.random.normal(second, images.shape),
        )
        angles = jnp.pi / 2 * times[:, None, None, None]
        noisy = jnp.cos(angles) * images + jnp.sin(angles) * noise
        return ((model.apply(params, noisy, times) - noise) ** 2).mean()

    params = jax.jit(model.init)(jax.random.key(1), images[:1], jnp.zeros(1))
    return training(loss, params, (images, jax.random.key(2)))
