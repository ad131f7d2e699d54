"""The same small models in each framework, and each framework's own way to load and run one.

`linear` is the model of the recorded vectors. `normed` is Dense, BatchNorm, dropout and Dense.
Its first Dense passes its input on, and its BatchNorm keeps only the last batch's statistics.
"""

import flax.linen as nn
import keras
import numpy as np
import optax
import safetensors.flax
import safetensors.numpy
import safetensors.torch
import torch
from flax import nnx, traverse_util

import fedweave as fw
from fedweave.learning import Model
from tests.learning.problem import DATA, PARAMS

W, B, EYE = PARAMS["w"], PARAMS["b"], np.eye(4, dtype=np.float32)


def logits(module, batch):
    return module(batch["x"])


def loss(module, batch):
    return optax.softmax_cross_entropy_with_integer_labels(logits(module, batch), batch["y"])


def constant(array):
    return lambda *_, **__: np.array(array)


def trained(process, cohort, rounds=1):
    state = process.initialize()
    own = fw.learning.ClientStates(process) if process.initialize_client else None
    own = [] if own is None else [own.get(cohort.client_ids)]
    for _ in range(rounds):
        state, metrics, *own = process.next(state, cohort, *own)
    return process.get_params(state), metrics, *own


class Nnx:
    def model(self, module, loss=loss, **options):
        return Model.from_flax(module, loss, DATA.batch_type, predict=logits, **options)

    def linear(self):
        module = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
        module.kernel[...], module.bias[...] = W, B
        return module

    def line(self, exported):
        return {"w": exported.kernel[...], "b": exported.bias[...]}

    def normed(self, rate=0.0):
        rngs = nnx.Rngs(0)
        first, norm = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, momentum=0.0, rngs=rngs)
        first.kernel[...] = EYE
        return nnx.Sequential(first, norm, nnx.Dropout(rate, rngs=rngs), self.linear())

    norm = "layers.1"

    def mean(self, exported):
        return exported.layers[1].mean[...]

    def predict(self, exported, x):
        exported.eval()
        return exported(x)

    def load(self, path):
        fresh, arrays = self.normed(), safetensors.flax.load_file(path)
        nnx.update(fresh, nnx.restore_int_paths(traverse_util.unflatten_dict(arrays, sep=".")))
        return fresh


class Normed(nn.Module):
    rate: float

    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(4, kernel_init=constant(EYE))(x)
        x = nn.BatchNorm(use_running_average=not train, momentum=0.0)(x)
        x = nn.Dropout(self.rate, deterministic=not train)(x)
        return nn.Dense(3, kernel_init=constant(W), bias_init=constant(B))(x)


class Linen(Nnx):
    def linear(self):
        return nn.Dense(3, kernel_init=constant(W), bias_init=constant(B))

    def line(self, exported):
        return {"w": exported["params"]["kernel"], "b": exported["params"]["bias"]}

    def normed(self, rate=0.0):
        return Normed(rate)

    norm = "BatchNorm_0"

    def mean(self, exported):
        return exported["batch_stats"]["BatchNorm_0"]["mean"]

    def predict(self, exported, x):
        return self.normed().apply(exported, x, train=False)

    def load(self, path):
        return traverse_util.unflatten_dict(safetensors.flax.load_file(path), sep=".")


class Keras:
    def model(self, module, loss=loss, **options):
        return Model.from_keras(module, loss, DATA.batch_type, predict=logits, **options)

    def linear(self):
        return keras.Sequential([keras.Input((4,)), self._dense(W, B)])

    def line(self, exported):
        return dict(zip("wb", exported.get_weights(), strict=True))

    def normed(self, rate=0.0):
        middle = keras.layers.BatchNormalization(momentum=0.0), keras.layers.Dropout(rate)
        layers = self._dense(EYE, np.zeros(4)), *middle, self._dense(W, B)
        return keras.Sequential([keras.Input((4,)), *layers])

    norm = "batch_normalization"

    def mean(self, exported):
        return exported.layers[1].moving_mean.value

    def predict(self, exported, x):
        return exported(x)

    def load(self, path):
        keras.utils.clear_session(free_memory=False)
        fresh, arrays = self.normed(), safetensors.numpy.load_file(path)
        for weight in fresh.weights:
            weight.assign(arrays[weight.path])
        return fresh

    def _dense(self, w, b):
        return keras.layers.Dense(
            len(b), kernel_initializer=constant(w), bias_initializer=constant(b)
        )


class Torch:
    def model(self, module, **options):
        def loss(module, batch):
            return torch.nn.functional.cross_entropy(
                module(batch["x"]), batch["y"], reduction="none"
            )

        return Model.from_torch(module, loss, DATA.batch_type, predict=logits, **options)

    def linear(self):
        return self._dense(W, B)

    def line(self, exported):
        return {"w": exported.weight.detach().numpy().T, "b": exported.bias.detach().numpy()}

    def normed(self):
        norm = torch.nn.BatchNorm1d(4, momentum=1.0)
        return torch.nn.Sequential(self._dense(EYE, np.zeros(4)), norm, self.linear())

    def mean(self, exported):
        return exported[1].running_mean.numpy()

    def predict(self, exported, x):
        return exported.eval()(torch.tensor(x)).detach().numpy()

    def load(self, path):
        fresh = self.normed()
        fresh.load_state_dict(safetensors.torch.load_file(path))
        return fresh

    def _dense(self, w, b):
        module = torch.nn.Linear(*w.shape)
        module.load_state_dict({"weight": torch.tensor(w.T), "bias": torch.tensor(b)})
        return module


ON_JAX = {"nnx": Nnx(), "linen": Linen(), "keras": Keras()}
KINDS = ON_JAX | {"torch": Torch()}
