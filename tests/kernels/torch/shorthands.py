"""Shorthands for the cases: small functions that, between them, reach every rule.

Each takes images `x` of the shape [rows, 4, 6, 6], weights `w` of [4, 4, 3, 3], and labels `i` of
[rows, 6] from 0 to 3. Half of the floats are multiples of 0.5, so that kinks and ties are hit.
"""

import torch


def vec(x):
    return x[:, :, 0, 0]


def seq(x):
    return x[:, :, 0]


def mat(w):
    return w[:, :, 0, 0]


def wide(w):
    """[4, 6]"""
    return w[:, :2, 0].flatten(1)


def cube(x):
    return x.view(-1, 2, 2, 6, 6)


def unit(x):
    return x.sigmoid() * 0.9 + 0.05


def apart(x):
    """With no ties, for where PyTorch does not say who wins one."""
    return x + torch.arange(x[0].numel()).view(x.shape[1:]) * 1.37e-3


def positive_definite(w):
    return mat(w) @ mat(w).T + torch.eye(4)


def each(*functions, of=lambda x: x):
    return lambda x, w, i: [f(of(x)) for f in functions]
