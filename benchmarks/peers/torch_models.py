"""The workloads' models in PyTorch, with the initial parameters of the JAX ones."""

import torch
from torch import nn


class ChannelsLast(nn.Module):
    def forward(self, images):
        return images.movedim(1, -1).flatten(1)


class CharModel(nn.Module):
    def __init__(self, params):
        super().__init__()
        (table,), (entering, recurrent, bias), head = params
        self.embedding = nn.Embedding.from_pretrained(torch.tensor(table), freeze=False)
        lstm = nn.LSTM(len(entering), len(recurrent), batch_first=True)
        self.lstm = holding(lstm, entering.T, recurrent.T, bias, 0 * bias)
        self.lstm.bias_hh_l0.requires_grad = False  # The others' LSTMs have one bias, not two.
        self.head = dense(*head)

    def forward(self, letters):
        return self.head(self.lstm(self.embedding(letters))[0])


class Block(nn.Module):
    def __init__(self, first, second, shortcut=None):
        super().__init__()
        stride, width = 1 if shortcut is None else 2, first.shape[-1]
        self.first, self.second = convolution(first, stride=stride), convolution(second)
        self.first_norm, self.second_norm = nn.BatchNorm2d(width), nn.BatchNorm2d(width)
        self.shortcut = nn.Identity() if shortcut is None else convolution(shortcut, stride=stride)

    def forward(self, images):
        inner = self.first_norm(self.first(images)).relu()
        return (self.second_norm(self.second(inner)) + self.shortcut(images)).relu()


def convolution(w, b=None, stride=1) -> nn.Module:
    layer = nn.Conv2d(*w.shape[2:], len(w), stride, padding=len(w) // 2, bias=b is not None)
    return holding(layer, w.transpose(3, 2, 0, 1), b)


def dense(w, b) -> nn.Module:
    return holding(nn.Linear(*w.shape), w.T, b)


def holding(layer, *arrays) -> nn.Module:
    names = layer.state_dict()
    layer.load_state_dict({name: torch.tensor(x) for name, x in zip(names, arrays, strict=False)})
    return layer


def resnet(params) -> nn.Module:
    first, *blocks, head = params
    body = convolution(*first), *(Block(*filters) for filters in blocks)
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), dense(*head))


def image_model(params) -> nn.Module:
    layers, images = [], False
    for w, b in params:
        if images != (w.ndim == 4):
            layers.append(ChannelsLast() if images else nn.Unflatten(1, (1, 28, 28)))
            images = not images
        if images:
            layers += convolution(w, b), nn.ReLU(), nn.MaxPool2d(2)
        else:
            layers += dense(w, b), nn.ReLU()
    return nn.Sequential(*layers[:-1])


def model_of(job) -> nn.Module:
    model = {"char": CharModel, "resnet": resnet}.get(job.name, image_model)(job.params())
    return model.to(memory_format=torch.channels_last)  # PyTorch's advice for convolutions.


def losses(model, batch):
    """Each example's cross-entropy. That of a text is the mean over its characters."""
    scores, labels = model(batch["x"]), batch["y"].long()
    each = nn.functional.cross_entropy(scores.flatten(0, -2), labels.flatten(), reduction="none")
    return each if labels.ndim == 1 else each.view(labels.shape).mean(1)


def mean_loss(model, x, y):
    return nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten().long())
