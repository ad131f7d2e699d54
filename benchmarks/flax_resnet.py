"""The `resnet` workload in Flax Linen, with the layers and the settings of the PyTorch module."""

import flax.linen as nn
import jax.numpy as jnp
import optax

import fedweave as fw


def convolved(x, w, stride=1, use_bias=False):
    options = {"use_bias": use_bias, "kernel_init": nn.initializers.constant(w)}
    return nn.Conv(w.shape[-1], w.shape[:2], stride, len(w) // 2, **options)(x)


def normalised(x):
    return nn.BatchNorm(momentum=0.9)(x)


def loss(module, batch):
    scores = module(batch["x"])
    return optax.softmax_cross_entropy_with_integer_labels(scores, batch["y"])


def from_flax(params, batch_type):
    (stem, _), *blocks, (head, _) = params

    class ResNet(nn.Module):
        @nn.compact
        def __call__(self, images):
            x = convolved(jnp.moveaxis(images, 1, -1), stem, use_bias=True)
            for first, second, *shortcut in blocks:
                inner = nn.relu(normalised(convolved(x, first, 2 if shortcut else 1)))
                passed = convolved(x, *shortcut, 2) if shortcut else x
                x = nn.relu(normalised(convolved(inner, second)) + passed)
            first = nn.initializers.constant(head)
            return nn.Dense(head.shape[-1], kernel_init=first, name="head")(x.mean((1, 2)))

    return fw.learning.Model.from_flax(ResNet(), loss, batch_type)
