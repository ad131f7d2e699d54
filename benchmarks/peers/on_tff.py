"""TensorFlow Federated's `build_weighted_fed_avg`, on Keras models and its C++ runtime."""

from collections import OrderedDict

import tensorflow as tf
import tensorflow_federated as tff

from benchmarks.peers.job import given

job, layers = given(), tf.keras.layers
params = job.params()


def image_layers():
    if params[0][0].ndim == 4:
        yield layers.Reshape((28, 28, 1))
    for w, b in params[:-1]:
        if w.ndim == 4:
            yield layers.Conv2D(len(b), w.shape[:2], padding="same", activation="relu")
            yield layers.MaxPooling2D()
        else:
            yield layers.Flatten()
            yield layers.Dense(len(b), activation="relu")


def text_layers():
    (table,), (_, recurrent, _), _ = params
    return layers.Embedding(*table.shape), layers.LSTM(len(recurrent), return_sequences=True)


def dataset(client):
    return tf.data.Dataset.from_tensor_slices(OrderedDict(job.rows(client))).batch(job.batch)


def model():
    body = text_layers() if job.is_text else image_layers()
    first = layers.InputLayer(spec["x"].shape[1:], dtype=spec["x"].dtype)
    network = tf.keras.Sequential([first, *body, layers.Dense(len(params[-1][-1]))])
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return tff.learning.models.from_keras_model(network, loss, spec)


spec = dataset(0).element_spec
sgd = tff.learning.optimizers.build_sgdm(job.rate)
process = tff.learning.algorithms.build_weighted_fed_avg(model, sgd)
weights = tff.learning.models.ModelWeights([w for layer in params for w in layer], [])
state = process.set_model_weights(process.initialize(), weights)
for cohort in job.cohorts:
    state = process.next(state, [dataset(client) for client in cohort]).state
    job.lap()
job.report(process.get_model_weights(state).trainable[-1])
