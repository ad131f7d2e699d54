"""A Flax CNN on FEMNIST, where each client is one writer (LEAF: Caldas et al., 2018)."""

import argparse

import optax
from flax import nnx

import fedweave as fw


class Cnn(nnx.Module):
    def __init__(self, width, rngs):
        self.first = nnx.Conv(1, width, (5, 5), rngs=rngs)
        self.second = nnx.Conv(width, 2 * width, (5, 5), rngs=rngs)
        self.hidden = nnx.Linear(7 * 7 * 2 * width, 4 * width, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.head = nnx.Linear(4 * width, 62, rngs=rngs)

    def __call__(self, pixels):
        x = 1 - pixels.reshape(-1, 28, 28, 1)  # LEAF's background is 1, and its ink 0
        for convolution in self.first, self.second:
            x = nnx.max_pool(nnx.relu(convolution(x)), (2, 2), (2, 2))
        return self.head(self.dropout(nnx.relu(self.hidden(x.reshape(x.shape[0], -1)))))


def loss(module, batch):
    return optax.softmax_cross_entropy_with_integer_labels(module(batch["x"]), batch["y"])


def correct(module, batch):
    return module(batch["x"]).argmax(1) == batch["y"]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", help="LEAF's files, in train/ and test/")
parser.add_argument("--rounds", type=int, default=100)
parser.add_argument("--width", type=int, default=32, help="filters in the first convolution")
parser.add_argument("--out", help="a run folder to write")
options = parser.parse_args()

train, test = (fw.data.load(options.folder, split=split) for split in ("train", "test"))
module = Cnn(options.width, nnx.Rngs(0))
model = fw.learning.Model.from_flax(module, loss, train.batch_type, {"accuracy": correct})
result = fw.experiment.train(
    fw.learning.fed_avg(model, optax.sgd(0.05)),
    train,
    options.rounds,
    batch_size=20,
    sampler=fw.data.samplers.uniform(min(10, len(train)), seed=0),
    test=test,
    seed=0,
    out=options.out,
)
print(f"Accuracy on held-out characters: {result.history[-1]['test_accuracy']:.1%}")

# From here on, it is plain Flax.
model.export(result.params).eval()
writer = test.client_ids[0]
rows = {name: test[writer][name] for name in "xy"}
print(f"On those of writer {writer}: {nnx.jit(correct)(module, rows).mean():.1%}")
