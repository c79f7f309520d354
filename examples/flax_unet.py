"""Train a small 3D U-Net in Flax to find bright blobs in noise, on gradkernels' kernels.

It needs the `flax` extra. `gradkernels bench jax-unet` times such a step beside JAX's own.
"""

import argparse
import time
from functools import partial

import jax
import optax
from flax import linen
from jax import numpy as jnp

import gradkernels.jax as gkj

Conv = partial(linen.Conv, conv_general_dilated=gkj.conv_general_dilated)


class Block(linen.Module):
    width: int

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for n in range(2):
            scale = self.param(f"scale{n}", linen.initializers.ones, self.width)
            bias = self.param(f"bias{n}", linen.initializers.zeros, self.width)
            x = gkj.group_norm_swish(Conv(self.width, (3, 3, 3))(x), 8, scale, bias)
        return x


class UNet(linen.Module):
    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        skips = []
        for width in 16, 32:
            skips.append(Block(width)(x))
            x = gkj.max_pool(skips[-1], (2, 2, 2), (2, 2, 2))
        x = Block(64)(x)
        for skip in reversed(skips):
            x = gkj.resize(x, (*skip.shape[:-1], x.shape[-1]), "linear")
            x = Block(skip.shape[-1])(jnp.concatenate([x, skip], -1))
        return Conv(2, (1, 1, 1))(x)


def batch(key: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Two noisy volumes, and which of their voxels are in a blob."""
    coarse, noise = jax.random.split(key)
    shape = 2, size, size, size, 1
    blobs = gkj.resize(jax.random.normal(coarse, (2, 4, 4, 4, 1)), shape, "cubic") > 0.5
    return blobs + jax.random.normal(noise, shape), blobs[..., 0].astype(int)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--size", type=int, default=32, help="of a volume's edge")
    given, model, optimiser = parser.parse_args(), UNet(), optax.adam(3e-3)

    @jax.jit
    def step(parameters: dict, state: tuple, key: jax.Array) -> tuple:
        x, labels = batch(key, given.size)

        def loss(parameters: dict) -> jax.Array:
            logits = model.apply(parameters, x)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        value, gradients = jax.value_and_grad(loss)(parameters)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(parameters, updates), state, value

    parameters = jax.jit(model.init)(jax.random.key(0), jnp.zeros((1, 4, 4, 4, 1)))
    state = optimiser.init(parameters)
    for number in range(given.steps):
        start = time.perf_counter()
        parameters, state, value = step(parameters, state, jax.random.key(number))
        print(f"step {number:2}  loss {float(value):.4f}  {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
