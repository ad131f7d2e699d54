"""Federated averaging, as TensorFlow Federated's tutorials on custom algorithms write it.

The first import used to read `import tensorflow_federated as tff`.
It needs the `tensorflow` extra.
"""

import collections

import numpy as np
import tensorflow as tf

import fedweave as tff

FEATURES, CLASSES = 4, 3

BATCH_TYPE = tff.to_type(
    collections.OrderedDict(
        x=tf.TensorSpec([None, FEATURES], tf.float32), y=tf.TensorSpec([None], tf.int32)
    )
)
MODEL_TYPE = tff.to_type(
    collections.OrderedDict(
        weights=tf.TensorSpec([FEATURES, CLASSES], tf.float32),
        bias=tf.TensorSpec([CLASSES], tf.float32),
    )
)
LOCAL_DATA_TYPE = tff.SequenceType(BATCH_TYPE)
SERVER_MODEL_TYPE = tff.FederatedType(MODEL_TYPE, tff.SERVER)
CLIENT_DATA_TYPE = tff.FederatedType(LOCAL_DATA_TYPE, tff.CLIENTS)


@tf.function
def cross_entropy(model, batch):
    logits = tf.matmul(batch["x"], model["weights"]) + model["bias"]
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(batch["y"], logits))


@tff.tf_computation(MODEL_TYPE, BATCH_TYPE)
def batch_loss(model, batch):
    return cross_entropy(model, batch)


@tff.tf_computation(MODEL_TYPE, BATCH_TYPE, tf.float32)
def batch_train(model, batch, learning_rate):
    variables = collections.OrderedDict(
        (name, tf.Variable(value, name=name)) for name, value in model.items()
    )

    @tf.function
    def descend(variables, batch):
        with tf.GradientTape() as tape:
            loss = cross_entropy(variables, batch)
        for name, gradient in tape.gradient(loss, variables).items():
            variables[name].assign_sub(learning_rate * gradient)
        return variables

    return descend(variables, batch)


@tff.federated_computation(MODEL_TYPE, tf.float32, LOCAL_DATA_TYPE)
def local_train(model, learning_rate, batches):
    @tff.federated_computation(MODEL_TYPE, BATCH_TYPE)
    def step(model, batch):
        return batch_train(model, batch, learning_rate)

    return tff.sequence_reduce(batches, model, step)


@tff.federated_computation(MODEL_TYPE, LOCAL_DATA_TYPE)
def local_eval(model, batches):
    loss = tff.federated_computation(lambda batch: batch_loss(model, batch), BATCH_TYPE)
    return tff.sequence_sum(tff.sequence_map(loss, batches))


@tff.federated_computation(SERVER_MODEL_TYPE, CLIENT_DATA_TYPE)
def federated_eval(model, data):
    return tff.federated_mean(tff.federated_map(local_eval, [tff.federated_broadcast(model), data]))


@tff.federated_computation(
    SERVER_MODEL_TYPE, tff.FederatedType(tf.float32, tff.SERVER), CLIENT_DATA_TYPE
)
def federated_train(model, learning_rate, data):
    received = [tff.federated_broadcast(model), tff.federated_broadcast(learning_rate), data]
    return tff.federated_mean(tff.federated_map(local_train, received))


def client_dataset(label, count):
    """Each client sees one class."""
    x = np.random.default_rng(label).normal(np.eye(FEATURES)[label], 0.5, (count, FEATURES))
    rows = collections.OrderedDict(x=x.astype(np.float32), y=np.full(count, label, np.int32))
    return tf.data.Dataset.from_tensor_slices(rows).batch(8)


data = [client_dataset(label, count) for label, count in enumerate([16, 21, 13])]
model = collections.OrderedDict(
    weights=np.zeros([FEATURES, CLASSES], np.float32), bias=np.zeros([CLASSES], np.float32)
)

if __name__ == "__main__":
    print(federated_train.type_signature)
    for number in range(1, 6):
        model = federated_train(model, 0.5, data)
        print(f"round {number}, loss {federated_eval(model, data):.4f}")
