"""Cases of operations on tensors, in groups that are exported together."""

import math

import torch
from torch.nn import functional as F

from tests.kernels.torch.shorthands import (
    apart,
    cube,
    each,
    mat,
    seq,
    unit,
    vec,
    wide,
)


def written(x, w, i):
    y = x.clone()
    y[:, 1] = x[:, 0] * 2
    y[:, :, 1::2] += w[0, 0, 0, 0]
    y[y > 1] = 0.25
    y[:, 2].mul_(3).sub_(1)
    y.diagonal(1, 2, 3).copy_(x[:, :, 0, :5])
    y[:, :, 0, :2] = 7
    y[x[:, :, 0, 0] > 0] = w[0, 0, 0, 0]
    return y


def without_gradient(x, w, i):
    with torch.no_grad():
        scale = x.abs().mean(1, keepdim=True) + w.sum()
        view, same = x[:, :1], x.float()
    cut = (x * 2).detach_()
    return (
        x * scale
        + x.detach() * x
        + x.data * x
        + view * x
        + same
        + cut * x
        + torch.tensor(w)[0, 0, 0, 0]
    )


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, strength):
        context.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -context.strength * gradient, None


reverse = Reversed.apply


class Signs(torch.autograd.Function):
    @staticmethod
    def forward(x, scale):
        return x.sign() * scale, x > 0

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(*inputs)

    @staticmethod
    def backward(context, gradient, _):
        x, scale = context.saved_tensors
        gradient[x.abs() > 1] = 0
        return gradient * scale, gradient * x / x.shape[0]


def in_bfloat16(x, w, i):
    with torch.autocast("cpu", torch.bfloat16):
        return F.linear(vec(x).round(), mat(w).round()).float()


def checkpointed(x, w, i):
    return [
        torch.utils.checkpoint.checkpoint(lambda y: (y @ mat(w)).sin(), vec(x), use_reentrant=again)
        for again in (False, True)
    ]


TENSORS = {
    "arithmetic": {
        "trigonometry": each(torch.sin, torch.cos, torch.atan, torch.sinh, torch.cosh, torch.asinh),
        "on the unit interval": each(
            torch.acos,
            torch.asin,
            torch.atanh,
            torch.tan,
            torch.erfinv,
            torch.special.ndtri,
            torch.logit,
            of=unit,
        ),
        "on positive numbers": each(
            torch.log,
            torch.log2,
            torch.log10,
            torch.log1p,
            torch.sqrt,
            torch.rsqrt,
            torch.acosh,
            torch.reciprocal,
            torch.lgamma,
            torch.digamma,
            lambda x: x.polygamma(1),
            of=lambda x: x * x + 1.5,
        ),
        "exponentials": each(
            torch.exp,
            torch.exp2,
            torch.expm1,
            torch.erf,
            torch.erfc,
            torch.special.i0e,
            torch.special.i1e,
            torch.special.i1,
            torch.i0,
            of=lambda x: x / 3 + 0.01,
        ),
        "roundings": each(
            torch.ceil,
            torch.floor,
            torch.round,
            torch.trunc,
            torch.sign,
            torch.frac,
            torch.neg,
            lambda x: (x + 0.01).round(decimals=1),
            torch.signbit,
        ),
        "abs": each(torch.abs),
        "clamp": lambda x, w, i: (
            x.clamp(-1, 0.5),
            x.clamp(min=0),
            x.clamp(max=x[:, :1]),
            i.clamp(1, 2),
        ),
        "extremes": lambda x, w, i: [
            f(x, x[:, :1]) for f in (torch.maximum, torch.minimum, torch.fmax, torch.fmin)
        ],
        "sums": lambda x, w, i: (
            x.add(w[0, 0, 0, 0], alpha=2),
            1 - x,
            x.sub(i[:, None, None], alpha=3),
            i + 0.5,
        ),
        "quotients": lambda x, w, i: (
            x / unit(x),
            i / 2,
            (i - 2) // 2,
            (i - 2).div(2, rounding_mode="trunc"),
            (i - 2) % 3,
            x.div(0.7, rounding_mode="floor"),
            x.div(0.7, rounding_mode="trunc"),
            x.fmod(0.7),
            x % 0.7,
        ),
        "powers": lambda x, w, i: (x**2, x**3, x**0, unit(x) ** -1.5, 2**x, i**2),
        "a power of tensors": lambda x, w, i: unit(x) ** x.sin(),
        "of two": lambda x, w, i: [
            f(x, unit(x[:, :1])) for f in (torch.atan2, torch.hypot, torch.logaddexp, torch.xlogy)
        ],
        "copysign": lambda x, w, i: unit(x).copysign(x),
        "comparisons": lambda x, w, i: (
            x < 0,
            x <= 0,
            x > w[0, 0, 0, 0],
            x >= 0.5,
            i == 1,
            i != 1.5,
        ),
        "logic": lambda x, w, i: (
            i.logical_and(i - 1),
            i.logical_or(i - 1),
            i.logical_xor(i - 1),
            i.logical_not(),
            ~(i > 1),
            (x / 0).isinf(),
            (x / 0).isnan(),
            x.isfinite(),
            torch.isin(i, torch.tensor([1, 3])),
        ),
        "bits": lambda x, w, i: (
            i & 1,
            i | 4,
            i ^ 3,
            ~i,
            i << 2,
            i >> 1,
            i.bitwise_and(1),
            i.bitwise_or(4),
            i.bitwise_xor(3),
            i.bitwise_left_shift(1),
            i.bitwise_right_shift(1),
            i.float().view(torch.int32),
        ),
        "64 bits": lambda x, w, i: (
            (i * 2654435761 + 2**40) % 1009,
            (x.double() + 1e9 - 1e9).float(),
        ),
        "where": lambda x, w, i: (
            torch.where(x > 0, x, 2.0),
            x.masked_fill(x < 0, -1),
            x.nan_to_num(),
        ),
        "casts": lambda x, w, i: (
            x.long(),
            x.bool(),
            i.float(),
            x.round().half().float(),
            (i * 100).byte(),
        ),
        "the rows as a number": lambda x, w, i: (
            x / x.shape[0],
            x * x.numel() ** -0.5,
            x + (2 * x.shape[0] - 1),
        ),
        "item": lambda x, w, i: x * (w.sum().item() + 1) / i.sum().add(1).item(),
        "complex": lambda x, w, i: (
            torch.view_as_real(
                torch.view_as_complex(x.view(-1, 72, 2))
                * torch.polar(unit(x), x).view(-1, 144)[:, :72].conj()
            ),
            torch.complex(unit(x), x).abs(),
            torch.complex(unit(x), x).angle(),
        ),
    },
    "activations": {
        **{
            f.__name__: each(f)
            for f in (
                F.relu,
                F.relu6,
                F.hardtanh,
                F.hardsigmoid,
                F.hardswish,
                F.leaky_relu,
                F.elu,
                F.selu,
                F.gelu,
                F.silu,
                F.mish,
                F.softplus,
                F.softsign,
                F.softshrink,
                F.hardshrink,
                F.tanhshrink,
                F.logsigmoid,
                F.glu,
                F.rrelu,
                torch.sigmoid,
                torch.tanh,
            )
        },
        "with options": each(
            lambda x: F.celu(x, 0.5),
            lambda x: F.gelu(x, approximate="tanh"),
            lambda x: F.softplus(x, 2, 1),
            lambda x: F.threshold(x, 0.5, -2),
        ),
        "prelu": lambda x, w, i: F.prelu(x, w[:, 0, 0, 0]),
        "softmax": each(
            lambda x: x.softmax(1), lambda x: x.log_softmax(-1), lambda x: x.softmax(0)
        ),
        "no gradient": without_gradient,
        "reversed gradient": lambda x, w, i: reverse(x * w[0, 0, 0, 0], 0.3).sin(),
        "straight through": lambda x, w, i: Signs.apply(x, w[0, :, :1, :1]),
        "autocast": in_bfloat16,
        "checkpoint": checkpointed,
    },
    "shapes": {
        "views": each(
            lambda x: x.flatten(1),
            lambda x: x.reshape(-1, 6),
            lambda x: x[:, None].squeeze(1),
            lambda x: x.transpose(0, 2),
            lambda x: x.permute(0, 3, 1, 2) * 2,
            lambda x: x.mT.contiguous(),
            lambda x: x[:, :1].expand(-1, 3, -1, -1),
            lambda x: x.movedim(1, -1),
        ),
        "len": lambda x, w, i: x.reshape(len(x), -1) / len(x),
        "slices": each(
            lambda x: x[:, 1:-1, ::2, -4:],
            lambda x: x[..., -1],
            lambda x: x[:, 9:],
            lambda x: x.narrow(2, 1, 3),
        ),
        "pieces": lambda x, w, i: (*x.chunk(3, 1), *x.split([1, 5], -1), *vec(x).unbind(1)),
        "joins": lambda x, w, i: (
            torch.cat([x, torch.empty(0), x * 2], 1),
            torch.stack([seq(x)[:, 0], i], -1),
        ),
        "repeats": lambda x, w, i: (
            x.repeat(1, 2, 1, 3),
            x.repeat_interleave(2, 1),
            w[0].repeat(x.shape[0], 1, 1, 1),
            x.tile(2),
        ),
        "rearranged": each(
            lambda x: x.flip(1, 3),
            lambda x: x.roll((1, -2), (2, 3)),
            lambda x: x.rot90(1, (2, 3)),
            lambda x: F.pixel_shuffle(x, 2),
            lambda x: F.pixel_unshuffle(x, 2),
            lambda x: F.channel_shuffle(x, 2),
            lambda x: x.unfold(2, 3, 2),
        ),
        "triangles": each(
            torch.tril,
            lambda x: x.triu(1),
            lambda x: x.diagonal(-1, 1, 3),
            lambda x: x.diagonal(2, 2, 1),
            lambda x: vec(x).diag_embed(),
            lambda x: x[:, :, *torch.triu_indices(6, 6, 1)],
            lambda x: x[:, :, *torch.tril_indices(6, 6)],
        ),
        "new": lambda x, w, i: (
            torch.zeros_like(x),
            x.new_ones(x.shape[0], 2),
            torch.full_like(i, 3),
            torch.empty(2).fill_(2),
            torch.arange(x.shape[0]),
            torch.arange(1, 2, 0.3),
            torch.linspace(0, 1, 5),
            torch.eye(3),
            torch.tensor([1.0, 2.0]),
            torch.empty_like(x).zero_(),
            x.new_empty_strided((2,), (1,)).zero_(),
            torch.empty_permuted((2, 3), (1, 0)).zero_(),
            F.one_hot(i, 4),
        ),
        "written": written,
        **{
            f"{mode} padding": lambda x, w, i, mode=mode: (
                F.pad(seq(x), (2, 1), mode),
                F.pad(x, (1, 2, 3, 0), mode),
                F.pad(cube(x), (1,) * 6, mode),
            )
            for mode in ("constant", "reflect", "replicate", "circular")
        },
        "cropping": each(
            lambda x: F.pad(x, (-1, 2), value=3), lambda x: F.pad(x, (-1, 2, 0, 0), "reflect")
        ),
        "patches": lambda x, w, i: (
            F.unfold(x, 3, padding=1, stride=2),
            F.fold(x.view(-1, 36, 4), 4, 3),
        ),
    },
    "reductions": {
        "sums": lambda x, w, i: (
            x.sum(),
            x.sum((1, 3)),
            x.mean(),
            x.mean(0, True),
            i.sum(1),
            (x > 0).sum(),
            x.nansum(1),
        ),
        "products": each(lambda x: vec(x).prod(1), lambda x: unit(seq(x)).cumprod(-1)),
        "shared maxima": each(torch.max, torch.min, lambda x: x.amax((1, 2)), lambda x: x.amin(0)),
        "first maxima": lambda x, w, i: (
            *x.max(1),
            *x.min(-1, True),
            x.argmax(2),
            x.argmin(),
            *x.max(0),
        ),
        "truth": lambda x, w, i: ((x > 2).any(), i.any(1), (x > -2).all(1), x.count_nonzero(1)),
        "spread": each(
            lambda x: x.var(1),
            lambda x: x.std((2, 3), keepdim=True),
            lambda x: x.var(0, correction=0),
            lambda x: (x * 0).std(1),
            lambda x: torch.var_mean(x, 1)[0],
            torch.std,
        ),
        "norms": each(
            torch.norm,
            lambda x: x.norm(1, 1),
            lambda x: x.norm(3, -1),
            lambda x: x.norm(math.inf, 2),
            lambda x: x.norm(0, 1),
            lambda x: (x * 0).norm(dim=1),
            F.normalize,
            lambda x: x.logsumexp((0, 1)),
        ),
        "running": lambda x, w, i: (
            x.cumsum(1),
            x.cumsum(0),
            i.cumsum(1),
            *x.cummax(2),
            *x.cummin(1),
            x.diff(),
        ),
        "sorted": lambda x, w, i: (
            *x.sort(stable=True),
            *x.sort(dim=1, descending=True, stable=True),
            *apart(x).sort(2),
        ),
        "ranked": lambda x, w, i: (
            *apart(x).topk(2),
            *apart(x).topk(3, 1, False),
            *apart(x).kthvalue(2),
            *apart(x).median(1),
            w.median(),
        ),
        "buckets": lambda x, w, i: (
            torch.bucketize(x, torch.tensor([-1.0, 0, 2])),
            torch.searchsorted(seq(x).sort().values, x[:, :, 1], right=True),
        ),
    },
    "indexing": {
        "index": lambda x, w, i: (
            w[i],
            w[i - 4, 1],
            x[:, [0, 2], :, [1, 1]],
            x[torch.arange(x.shape[0]), i[:, 0]],
        ),
        "index_select": lambda x, w, i: (
            x.index_select(2, torch.tensor([5, 0, 0])),
            w.index_select(0, i[:, 0]),
        ),
        "at a tensor": lambda x, w, i: x[:, i.max()],
        "gather": lambda x, w, i: (
            seq(x).gather(1, i[:, None, :4]),
            vec(x).take_along_dim(i, 1),
            w.take(i),
        ),
        "scatter": lambda x, w, i: (
            vec(x).scatter(1, i[:, :1], 2.0),
            vec(x).scatter(1, i[:, :1], x[:, :1, 1, 1]),
            vec(x).scatter_add(1, i, x[:, 0, 1]),
        ),
        "scatter_reduce": lambda x, w, i: [
            vec(x).scatter_reduce(1, i, x[:, 0, 1] + 0.01, how, include_self=own)
            for how, own in (
                ("sum", False),
                ("mean", True),
                ("mean", False),
                ("amax", True),
                ("amin", False),
            )
        ],
        "index_put": lambda x, w, i: (
            mat(w).index_put((i[:, 0],), vec(x), True),
            mat(w).index_add(0, i[:, 1], vec(x), alpha=2),
            x.index_fill(1, torch.tensor([1]), 2),
            x.index_copy(1, torch.tensor([2, 0]), x[:, :2] * 2),
        ),
        "masked_scatter": lambda x, w, i: x.masked_scatter(x > 0, x * 2),
        "embedding": lambda x, w, i: (F.embedding(i, wide(w)), F.embedding(i, mat(w), 2)),
        "by frequency": lambda x, w, i: F.embedding(i, wide(w), scale_grad_by_freq=True),
        "bags": lambda x, w, i: (
            *(
                F.embedding_bag(i, apart(wide(w)[None])[0], mode=mode, padding_idx=1)
                for mode in ("sum", "mean", "max")
            ),
            F.embedding_bag(i, mat(w), mode="sum", per_sample_weights=x[:, 0, 0]),
            F.embedding_bag(i, mat(w).detach()),
        ),
    },
}

# These need not run on padded rows.
EXACT = {
    "along the rows": {
        "rows": lambda x, w, i: (
            x[0],
            x[-1],
            x.flip(0),
            torch.cat([x, x * 2]),
            x.repeat(2, 1, 1, 1),
            x.roll(1, 0),
        ),
        "interleaved": lambda x, w, i: x.transpose(0, 1).flatten(0, 1).cumsum(0),
        "contrastive": lambda x, w, i: (
            F.cross_entropy(vec(x) @ vec(x).T, torch.arange(x.shape[0])),
            (vec(x) @ vec(x).T).diag(),
            (vec(x) @ vec(x).T).masked_fill(torch.eye(x.shape[0]).bool(), 0),
        ),
        "fourier": lambda x, w, i: (
            torch.fft.irfft(torch.fft.rfft(x) * 2j),
            torch.fft.fft2(x, norm="ortho").real,
            torch.fft.ifft(torch.complex(x, x * x)).imag,
        ),
        "logcumsumexp": lambda x, w, i: x.logcumsumexp(1),
    },
}
