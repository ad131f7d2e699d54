"""A PyTorch ResNet with BatchNorm, on handwritten digits partitioned over 20 non-IID clients."""

import argparse

import torch
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from torch import nn

import fedweave as fw


def normalised(inputs, outputs, size, stride=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first, self.second = (
            normalised(inputs, outputs, 3, stride),
            normalised(outputs, outputs, 3),
        )
        self.shortcut = nn.Identity() if stride == 1 else normalised(inputs, outputs, 1, stride)

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def resnet():
    stem = normalised(1, 16, 3), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    return nn.Sequential(*stem, Block(16, 16, 1), Block(16, 32, 2), *head)


def loss(module, batch):
    return nn.functional.cross_entropy(module(batch["x"]), batch["y"], reduction="none")


def correct(module, batch):
    return module(batch["x"]).argmax(1) == batch["y"]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=30)
parser.add_argument("--out", default="runs/resnet")
options = parser.parse_args()

digits = load_digits()
columns = {"x": digits.images[:, None] / 16, "y": digits.target}
pooled = fw.data.ClientData.from_arrays(columns, ["all"] * len(digits.target))
train, test = fw.data.split_rows(pooled, 0.2)
train = fw.data.partitioners.dirichlet(train, clients=20, alpha=1.0)

torch.manual_seed(0)
module = resnet()
model = fw.learning.Model.from_torch(module, loss, train.batch_type, {"accuracy": correct})
process = fw.learning.fed_avg(model, torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9))
sampler = fw.data.samplers.uniform(5, seed=0)
result = fw.experiment.train(
    process,
    train,
    options.rounds,
    batch_size=16,
    sampler=sampler,
    test=test,
    seed=0,
    out=options.out,
)

# From here on, it is plain PyTorch.
fresh = resnet().eval()
fresh.load_state_dict(load_file(f"{options.out}/model.safetensors"))
accuracy = correct(fresh, {name: torch.tensor(test.column(name)) for name in "xy"}).float().mean()
print(f"Accuracy on held-out images: {accuracy:.1%}")
assert abs(accuracy - result.history[-1]["test_accuracy"]) < 0.01
