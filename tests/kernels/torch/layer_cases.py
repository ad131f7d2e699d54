"""Cases of layers, losses and draws, in groups that are exported together."""

import math

import torch
from torch.nn import functional as F

from tests.kernels.torch.shorthands import (
    apart,
    cube,
    each,
    mat,
    positive_definite,
    seq,
    unit,
    vec,
    wide,
)


def batch_norm(x, w, i):
    mean, variance = torch.zeros(4), torch.ones(4)
    return F.batch_norm(x, mean, variance, w[:, 0, 0, 0], w[:, 1, 0, 0], True, 0.3), mean, variance


def instance_norm(x, w, i):
    mean, variance = torch.zeros(4), torch.ones(4)
    return F.instance_norm(x, mean, variance, w[:, 0, 0, 0], w[:, 1, 0, 0]), mean, variance


def recurrent(kind, gates, layers=1, both=False, first=True, biased=True, projected=0):
    def run(x, w, i):
        ways, out, weights = 1 + both, projected or 3, []
        for layer in range(layers * ways):
            shapes = [(gates * 3, 6 if layer < ways else out * ways), (gates * 3, out)]
            shapes += [(gates * 3,)] * 2 * biased + [(out, 3)] * bool(projected)
            weights += [
                w.flatten().roll(7 * (layer + at))[: math.prod(shape)].view(shape) / 3
                for at, shape in enumerate(shapes)
            ]
        hidden, memory = (x[:, : layers * ways, at].transpose(0, 1) for at in (1, 2))
        state = (hidden[..., :out], memory[..., :3]) if kind == "lstm" else hidden[..., :3]
        given = seq(x) if first else seq(x).transpose(0, 1)
        return getattr(torch, kind)(given, state, weights, biased, layers, 0.0, True, both, first)

    return run


def multi_head(need_weights):
    def run(x, w, i):
        steps = seq(x).permute(2, 0, 1)
        packed, hidden = w.view(-1, 4)[:12], (i == 3) & (torch.arange(6) > 0)
        return F.multi_head_attention_forward(
            *(steps, steps, steps, 4, 2, packed, packed[:, 0], None, None, False, 0.0),
            *(mat(w), w[0, :, 1, 1], True, hidden, need_weights),
        )[: 1 + need_weights]

    return run


def time_major(x, w, i):
    steps = seq(x).permute(2, 0, 1).reshape(-1, 4)
    scores = (F.linear(steps, mat(w)).tanh() + w[0, :, 1, 1]) @ mat(w)
    return F.cross_entropy(scores, i.T.flatten()), scores.view(6, -1, 4)


def resized(mode, *options):
    def run(x, w, i):
        rank = {"linear": 1, "trilinear": 3}.get(mode, 2)
        ranks = (1, 2, 3) if "nearest" in mode else (rank,)
        images = [(seq(x), x, cube(x))[rank - 1] for rank in ranks]
        return [F.interpolate(y, mode=mode, **option) for y in images for option in options]

    return run


SIZES = {"size": 4}, {"scale_factor": 2}, {"scale_factor": 1.7}
CORNERS = {"size": 9, "align_corners": True}
sdpa = F.scaled_dot_product_attention

LAYERS = {
    "products": {
        "linear": lambda x, w, i: (
            F.linear(x, wide(w), w[:, 0, 1, 1]),
            F.linear(vec(x), w[:, 0, 0, 0]),
        ),
        "matmul": lambda x, w, i: (
            x @ x.mT,
            vec(x).mm(mat(w)),
            seq(x).bmm(x[:, 0]),
            mat(w) @ seq(x),
            vec(x) @ vec(x).T,
            vec(x).T @ vec(x),
            vec(x).mv(w[:, 0, 0, 0]),
            torch.addmm(w[:, 0, 1, 1], vec(x), mat(w), beta=2, alpha=3),
            seq(x).baddbmm(seq(x), x[:, 0]),
            torch.tensordot(x, wide(w), ([1, 2], [0, 1])),
        ),
        "einsum": lambda x, w, i: (
            torch.einsum("bchw, oc -> bohw", x, mat(w)),
            torch.einsum("...ii", x),
            torch.einsum("bi,ij,bj->b", vec(x), mat(w), vec(x)),
        ),
        "bilinear": lambda x, w, i: F.bilinear(vec(x), x[:, 0, 0, :3], w[..., 0], w[:, 0, 1, 1]),
        "distances": lambda x, w, i: (
            torch.cdist(seq(x), wide(w)),
            torch.cdist(vec(x), vec(x), 1),
            F.cosine_similarity(x, x.flip(2)),
            F.pairwise_distance(vec(x), x[:, :, 1, 1]),
        ),
        "attention": lambda x, w, i: (
            sdpa(x, x.flip(1), x * 2),
            sdpa(x[:, :, :4], x, x, is_causal=True, scale=0.3),
        ),
        "masked attention": lambda x, w, i: (
            sdpa(x, x, x, (i[:, None, :, None] > i[:, None, None])),
            sdpa(x, x, x, x[:, :1] * 2),
        ),
        "grouped attention": lambda x, w, i: sdpa(x, x[:, :2], x[:, 2:], enable_gqa=True),
        "multi-head attention": multi_head(False),
        "multi-head weights": multi_head(True),
        "time-major": time_major,
        "matrices": lambda x, w, i: (
            positive_definite(w).inverse(),
            positive_definite(w).det(),
            positive_definite(w).logdet(),
            torch.linalg.cholesky(positive_definite(w)),
            torch.linalg.solve(positive_definite(w), wide(w)),
            torch.linalg.solve_triangular(positive_definite(w).triu(), wide(w), upper=True),
        ),
    },
    "images": {
        "conv1d": lambda x, w, i: (
            F.conv1d(seq(x), w[:, :, 0], w[:, 0, 1, 1], 2, 1),
            F.conv1d(seq(x), w[:, :, 0, :2], padding="same"),
        ),
        "conv2d": lambda x, w, i: (
            F.conv2d(x, w, None, (2, 1), (1, 2), (1, 2)),
            F.conv2d(x, w[:, :2], groups=2),
        ),
        "depthwise": lambda x, w, i: F.conv2d(x, w[:, :1], padding=1, groups=4),
        "conv3d": lambda x, w, i: F.conv3d(cube(x), w.view(4, 2, 2, 3, 3), padding=1),
        "transposed": lambda x, w, i: (
            F.conv_transpose1d(seq(x), w[:, :, 0], w[:, 0, 1, 1], 2),
            F.conv_transpose2d(x, w[:, :3], None, 2, 1, 1, 2, 2),
            F.conv_transpose3d(cube(x), w.view(2, 4, 2, 3, 3), stride=(1, 2, 1)),
        ),
        "between convolutions": lambda x, w, i: [
            f(F.conv2d(x, w / 8, padding=1))
            for f in (
                lambda y: y * w[0, :, :1, :1] + x,
                lambda y: torch.cat([y, x], 1),
                lambda y: y.mean((2, 3)),
                lambda y: y * y.amax(1, True),
                lambda y: F.pad(y, (0, 1, 2, 0, 1, 1)),
                lambda y: y.permute(0, 2, 3, 1),
                lambda y: y.flatten(1),
                lambda y: y.sum(2),
                lambda y: y[:, :1, :1, :1] + x[:, None],
            )
        ],
        "max pools": lambda x, w, i: (
            F.max_pool1d(seq(x), 2),
            F.max_pool1d(vec(x), 2),
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool2d(x, 3, 2, ceil_mode=True),
            F.max_pool3d(cube(x), 2),
            F.max_pool2d(x, 2, 1, 1, 2),
        ),
        "max pools' positions": lambda x, w, i: (
            *F.max_pool2d(x, 3, 2, 1, return_indices=True),
            *F.max_pool3d(cube(x), 2, return_indices=True),
            F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
        ),
        "average pools": lambda x, w, i: (
            F.avg_pool1d(seq(x), 3, 2, 1),
            F.avg_pool2d(x, 3, 2, 1, True),
            F.avg_pool2d(x, 3, 2, 1, True, False),
            F.avg_pool2d(x, 2, divisor_override=3),
            F.avg_pool3d(cube(x), 2),
            F.lp_pool2d(unit(x), 2, 2),
        ),
        "adaptive pools": lambda x, w, i: (
            F.adaptive_avg_pool1d(seq(x), 4),
            F.adaptive_avg_pool2d(x, 1),
            F.adaptive_avg_pool2d(x, (7, 4)),
            F.adaptive_avg_pool3d(cube(x), (1, 2, 3)),
            F.adaptive_max_pool1d(seq(x), 4),
            *F.adaptive_max_pool2d(x, (4, 1), True),
            F.adaptive_max_pool3d(cube(x), 2),
        ),
        "nearest": resized("nearest", *SIZES),
        "nearest-exact": resized("nearest-exact", SIZES[2]),
        **{
            mode: resized(mode, *SIZES, CORNERS)
            for mode in ("linear", "bilinear", "bicubic", "trilinear")
        },
        "antialiased": each(
            *(
                lambda x, m=m: F.interpolate(x, (4, 3), mode=m, antialias=True)
                for m in ("bilinear", "bicubic")
            )
        ),
        "long or single": lambda x, w, i: (
            F.interpolate(x.view(-1, 1, 144).repeat(1, 1, 2), 100, mode="linear"),
            F.interpolate(x[:, :, :1, :1], (2, 3), mode="bilinear"),
        ),
        "grid_sample": lambda x, w, i: F.grid_sample(
            x, F.affine_grid(x[:, 0, :2, :3] / 3 + 0.013, x.shape, False), align_corners=False
        ),
    },
    "layers": {
        "batch norm": batch_norm,
        "other batch norms": lambda x, w, i: (
            F.batch_norm(seq(x), None, None, training=True),
            F.batch_norm(vec(x), torch.ones(4), torch.ones(4) * 2, w[:, 0, 0, 0]),
        ),
        "instance norm": instance_norm,
        "plain instance norm": each(F.instance_norm),
        "group norm": lambda x, w, i: (
            F.group_norm(x, 2, w[:, 0, 0, 0], w[:, 1, 0, 0]),
            F.group_norm(seq(x), 1),
        ),
        "layer norm": lambda x, w, i: (
            F.layer_norm(x, (6,), wide(w)[0], wide(w)[1]),
            F.layer_norm(x, (6, 6)),
        ),
        "rms norm": lambda x, w, i: (
            F.rms_norm(x, (6,), wide(w)[0]),
            F.rms_norm(x, (6, 6), eps=0.1),
        ),
        "other norms": lambda x, w, i: (
            F.local_response_norm(x, 2),
            torch._weight_norm(w, w[:, :1, :1, :1], 0),
        ),
        "lstm": recurrent("lstm", 4, layers=2, both=True),
        "projected lstm": recurrent("lstm", 4, first=False, biased=False, projected=2),
        "gru": recurrent("gru", 3, layers=2, first=False),
        "rnn_tanh": recurrent("rnn_tanh", 1, both=True),
        "rnn_relu": recurrent("rnn_relu", 1),
        "cells": lambda x, w, i: (
            *torch.lstm_cell(
                vec(x), (vec(x), x[:, :, 1, 1]), w.view(-1, 4)[:16], w.view(-1, 4)[16:32]
            ),
            torch.gru_cell(vec(x), vec(x), w.view(-1, 4)[:12], w.view(-1, 4)[12:24]),
        ),
    },
    "losses": {
        "cross-entropy": lambda x, w, i: [
            F.cross_entropy(vec(x), i[:, 0], reduction=r) for r in ("none", "mean", "sum")
        ],
        "weighted": lambda x, w, i: [
            F.cross_entropy(
                seq(x),
                i,
                torch.tensor([1, 2, 0.5, 3]),
                ignore_index=2,
                reduction=r,
                label_smoothing=0.1,
            )
            for r in ("none", "mean")
        ],
        "soft labels": lambda x, w, i: F.cross_entropy(
            x, x.flip(2).softmax(1), torch.arange(4.0), label_smoothing=0.2
        ),
        "nll": lambda x, w, i: (
            F.nll_loss(seq(x), i, torch.arange(1, 5.0)),
            F.nll_loss(vec(x), i[:, 0] * 0 - 100, reduction="sum"),
        ),
        "binary": lambda x, w, i: (
            F.binary_cross_entropy(unit(x), unit(x.flip(1)), x.detach().abs()),
            F.binary_cross_entropy(x.clamp(0, 1), (x.flip(1) > 0).float(), reduction="none")
            * 1e-10,
            F.binary_cross_entropy_with_logits(
                x, unit(x.flip(1)), pos_weight=torch.arange(6.0), reduction="none"
            ),
        ),
        "regression": lambda x, w, i: [
            f(x, x.flip(1)) for f in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)
        ],
        "likelihoods": lambda x, w, i: (
            F.kl_div(x.log_softmax(1), x.flip(2).softmax(1), reduction="batchmean"),
            F.poisson_nll_loss(x, unit(x)),
            torch.distributions.Normal(x, 1 + unit(x)).log_prob(x.flip(1)),
            torch.distributions.Categorical(logits=vec(x)).entropy(),
        ),
        "margins": lambda x, w, i: (
            F.margin_ranking_loss(x, x.flip(1), x.detach().sign()),
            F.soft_margin_loss(x, x.detach().sign()),
            F.hinge_embedding_loss(x, x.detach().sign()),
            F.multi_margin_loss(apart(vec(x)), i[:, 0]),
            F.triplet_margin_loss(vec(x), x[:, :, 1, 1], x[:, :, 2, 2]),
            F.multilabel_soft_margin_loss(vec(x), unit(vec(x))),
            F.cosine_embedding_loss(seq(x)[:, 0], seq(x)[:, 1], i[:, 0] % 2 * 2 - 1),
        ),
    },
}

# The values differ from PyTorch's, so their means and deviations are compared.
DRAWN = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout of channels": lambda x: F.dropout1d(x.view(-1, 1000, 2), 0.3),
    "alpha dropout": lambda x: F.alpha_dropout(x, 0.3, True),
    "time-major dropout": lambda x: F.dropout(x.T, 0.6).T,
    "merged dropout": lambda x: F.dropout(x.T.flatten(), 0.6).view(2000, -1).T,
    "attention": lambda x: sdpa(*[x.view(-1, 500, 4, 1)] * 3, dropout_p=0.4),
    "recurrent": lambda x: torch.rnn_relu(
        x[..., None],
        x.new_zeros(2, x.shape[0], 1),
        [torch.ones(1, 1), torch.zeros(1, 1)] * 2,
        False,
        2,
        0.5,
        True,
        False,
        True,
    )[0],
    "rand": lambda x: torch.rand(x.shape) + torch.rand_like(x),
    "randn": lambda x: torch.randn(x.shape) + torch.randn_like(x),
    "normal": lambda x: torch.normal(x, 2) + torch.empty_like(x).normal_(1, 3),
    "uniform": lambda x: torch.empty_like(x).uniform_(-1, 3),
    "exponential": lambda x: torch.empty_like(x).exponential_(2),
    "bernoulli": lambda x: (x * 0.2).bernoulli() + torch.empty_like(x).bernoulli_(0.7),
    "randint": lambda x: torch.randint(5, x.shape) + torch.randint(2, 4, x.shape),
    "randint_like": lambda x: torch.randint_like(x, 5) + torch.randint_like(x, 2, 4),
    "randperm": lambda x: x * (torch.randperm(2000) > torch.arange(2000)),
    "multinomial": lambda x: (x[:, :4] * torch.arange(4)).multinomial(2000, True),
    "without replacement": lambda x: (
        (x.view(-1, 4) * torch.arange(1, 5)).multinomial(2).view(x.shape[0], -1)
    ),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "gumbel": lambda x: F.gumbel_softmax(x.view(-1, 500, 4), hard=True),
    "beta": lambda x: x * torch.distributions.Beta(2.0, 3.0).sample((2000,)),
}
