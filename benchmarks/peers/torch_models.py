"""The workloads' models in PyTorch, with the first weights of the JAX ones."""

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
        self.lstm = nn.LSTM(len(entering), len(recurrent), batch_first=True)
        values = entering.T, recurrent.T, bias, 0 * bias
        names = self.lstm.state_dict()
        self.lstm.load_state_dict(dict(zip(names, map(torch.tensor, values), strict=True)))
        self.lstm.bias_hh_l0.requires_grad = False  # The others' LSTMs have one bias, not two.
        self.head = image_model([head])

    def forward(self, letters):
        return self.head(self.lstm(self.embedding(letters))[0])


def image_model(params) -> nn.Module:
    layers, images = [], False
    for w, b in params:
        if images != (w.ndim == 4):
            layers.append(ChannelsLast() if images else nn.Unflatten(1, (1, 28, 28)))
            images = not images
        layer = nn.Conv2d(*w.shape[2:], w.shape[0], padding=2) if images else nn.Linear(*w.shape)
        weight = w.transpose(3, 2, 0, 1) if images else w.T
        layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(b)})
        layers += [layer, nn.ReLU(), *([nn.MaxPool2d(2)] if images else [])]
    return nn.Sequential(*layers[:-1])


def model_of(job) -> nn.Module:
    model = (CharModel if job.is_text else image_model)(job.params())
    return model.to(memory_format=torch.channels_last)  # PyTorch's advice for convolutions.


def mean_loss(model, x, y):
    return nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten().long())
