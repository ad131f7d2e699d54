"""The workloads in Flax NNX, Linen and Keras, against the same models in plain JAX."""

import os
from collections.abc import Iterator

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx

import fedweave as fw
from benchmarks.measuring import Row
from benchmarks.rounds import against_fed_avg
from benchmarks.workloads import CNN, MLP, RATE

LIMIT = 1.15


def rounds() -> Iterator[Row]:
    os.environ["KERAS_BACKEND"] = "jax"
    kinds = {"NNX": from_nnx, "Linen": from_linen, "Keras": from_keras}
    variants = {name: (LIMIT, fed_avg_of(convert)) for name, convert in kinds.items()}
    yield from against_fed_avg("mlp", MLP, variants, passes=4)
    yield from against_fed_avg("cnn", CNN, variants, passes=2)


def fed_avg_of(convert):
    """Each framework starts from the plain model's weights."""
    return lambda plain: fw.learning.fed_avg(
        convert(plain.params, plain.batch_type), optax.sgd(RATE)
    )


def loss(module, batch):
    logs = jax.nn.log_softmax(module(batch["x"]))
    return -jnp.take_along_axis(logs, batch["y"][:, None], 1)[:, 0]


def forward(layers, x):
    for layer in layers[:-1]:
        if isinstance(layer, nn.Conv | nnx.Conv):
            images = x if x.ndim == 4 else x.reshape(-1, 28, 28, 1)
            x = nn.max_pool(nn.relu(layer(images)), (2, 2), (2, 2))
        else:
            x = nn.relu(layer(x.reshape(x.shape[0], -1)))
    return layers[-1](x)


def from_nnx(params, batch_type):
    class Network(nnx.Module):
        def __init__(self, rngs):
            self.layers = nnx.List()
            for w, _ in params:
                options = {"kernel_init": nn.initializers.constant(w), "rngs": rngs}
                window = [w.shape[:2]] if w.ndim == 4 else []
                kind = nnx.Conv if window else nnx.Linear
                self.layers.append(kind(*w.shape[-2:], *window, **options))

        def __call__(self, x):
            return forward([*self.layers], x)

    return fw.learning.Model.from_flax(Network(nnx.Rngs(0)), loss, batch_type)


def from_linen(params, batch_type):
    def layer(w):
        first = nn.initializers.constant(w)
        if w.ndim == 4:
            return nn.Conv(w.shape[-1], w.shape[:2], kernel_init=first)
        return nn.Dense(w.shape[-1], kernel_init=first)

    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            return forward([layer(w) for w, _ in params], x)

    return fw.learning.Model.from_flax(Network(), loss, batch_type)


def from_keras(params, batch_type):
    import keras  # once its backend is set
    from keras import layers

    stack = [keras.Input((784,))]
    if params[0][0].ndim == 4:
        stack.append(layers.Reshape((28, 28, 1)))
    for w, b in params[:-1]:
        if w.ndim == 4:
            stack += (
                layers.Conv2D(len(b), w.shape[:2], padding="same", activation="relu"),
                layers.MaxPool2D(2),
            )
        else:
            stack += layers.Flatten(), layers.Dense(len(b), "relu")
    module = keras.Sequential([*stack, layers.Dense(10)])
    module.set_weights(jax.tree.leaves(params))
    return fw.learning.Model.from_keras(module, loss, batch_type)
