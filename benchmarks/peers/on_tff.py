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


def resnet():
    """TFF starts each client from the initial running statistics, which training never reads."""

    def convolved(x, w, stride=1, **options):
        padding = "same" if stride == 1 else "valid"  # "same" would pad one side only.
        x = layers.ZeroPadding2D(len(w) // 2)(x) if stride != 1 else x
        first = tf.constant_initializer(w)
        options = {"use_bias": False, "kernel_initializer": first, **options}
        return layers.Conv2D(w.shape[-1], len(w), stride, padding, **options)(x)

    def normalised(x):
        return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)

    (w, _), *blocks, (head, _) = params
    images = tf.keras.Input(spec["x"].shape[1:])
    x = convolved(layers.Permute((2, 3, 1))(images), w, use_bias=True)
    for first, second, *shortcut in blocks:
        inner = tf.nn.relu(normalised(convolved(x, first, 2 if shortcut else 1)))
        passed = convolved(x, *shortcut, 2) if shortcut else x
        x = tf.nn.relu(normalised(convolved(inner, second)) + passed)
    dense = layers.Dense(head.shape[-1], kernel_initializer=tf.constant_initializer(head))
    return tf.keras.Model(images, dense(layers.GlobalAveragePooling2D()(x)))


def stack():
    body = text_layers() if job.name == "char" else image_layers()
    first = layers.InputLayer(spec["x"].shape[1:], dtype=spec["x"].dtype)
    return tf.keras.Sequential([first, *body, layers.Dense(len(params[-1][-1]))])


def dataset(client):
    return tf.data.Dataset.from_tensor_slices(OrderedDict(job.rows(client))).batch(job.batch)


def model():
    network = resnet() if job.name == "resnet" else stack()
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return tff.learning.models.from_keras_model(network, loss, spec)


spec = dataset(0).element_spec
sgd = tff.learning.optimizers.build_sgdm(job.rate)
process = tff.learning.algorithms.build_weighted_fed_avg(model, sgd)
state = process.initialize()
if job.name != "resnet":
    weights = tff.learning.models.ModelWeights([w for layer in params for w in layer], [])
    state = process.set_model_weights(state, weights)
for cohort in job.cohorts:
    state = process.next(state, [dataset(client) for client in cohort]).state
    job.lap()
job.report(process.get_model_weights(state).trainable[-1])
