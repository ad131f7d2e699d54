"""Well-known architectures at tiny sizes, each with its loss and a kind of data."""

import numpy as np
import peft
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import fedweave as fw

_RNG = np.random.default_rng(0)
_OWNERS = np.repeat([0, 1], [7, 5])  # In batches of 4, one ends with 3 rows and one with 1.
_LENGTHS = _RNG.integers(3, 9, 12)
DATA = fw.data.ClientData.from_arrays(
    {
        "image": _RNG.normal(size=(12, 3, 16, 16)).astype(np.float32),
        "tokens": _RNG.integers(3, 20, (12, 8), np.int32),
        "mask": (np.arange(8) < _LENGTHS[:, None]).astype(np.int32),
        "label": _RNG.integers(0, 3, 12, np.int32),
    },
    clients=_OWNERS,
)


def of_images(module, batch):
    found = module(batch["image"])
    return F.cross_entropy(getattr(found, "logits", found), batch["label"], reduction="none")


def of_pixels(module, batch):
    return F.cross_entropy(module(batch["image"]), batch["image"].argmax(1))


def of_tokens(module, batch):
    return F.cross_entropy(module(batch["tokens"], batch["mask"]), batch["label"])


def of_texts(module, batch):
    return module(batch["tokens"], attention_mask=batch["mask"], labels=batch["label"]).loss


def of_next_tokens(module, batch):
    labels = batch["tokens"].masked_fill(batch["mask"] == 0, -100)
    return module(batch["tokens"], attention_mask=batch["mask"], labels=labels).loss


def resnet():
    sizes = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1]}
    config = hf.ResNetConfig(**sizes, layer_type="basic", num_labels=3)
    return hf.ResNetForImageClassification(config), of_images


class InvertedResidual(nn.Module):
    def __init__(self, width):
        super().__init__()
        wide = 2 * width
        self.body = nn.Sequential(
            *(nn.Conv2d(width, wide, 1, bias=False), nn.BatchNorm2d(wide), nn.ReLU6()),
            *(nn.Conv2d(wide, wide, 3, 1, 1, groups=wide), nn.BatchNorm2d(wide), nn.Hardswish()),
        )
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, wide, 1), nn.Hardsigmoid(inplace=True)
        )
        self.out = nn.Conv2d(wide, width, 1)

    def forward(self, x):
        y = self.body(x)
        return x + self.out(y * self.gate(y))


def mobilenet():
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
    return nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), InvertedResidual(4), *head), of_images


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU())
        self.down = nn.Sequential(
            nn.MaxPool2d(2),
            nn.Conv2d(4, 8, 3, padding=1, padding_mode="reflect"),
            nn.InstanceNorm2d(8, affine=True),
            nn.LeakyReLU(inplace=True),
        )
        self.up, self.last = nn.ConvTranspose2d(8, 4, 2, 2), nn.Conv2d(16, 3, 1)

    def forward(self, x):
        near = self.first(x)
        far = self.down(near)
        wide = F.interpolate(far, near.shape[2:], mode="bilinear")
        return self.last(torch.cat([near, self.up(far), wide], 1))


SMALL = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}


def vit():
    config = hf.ViTConfig(**SMALL, image_size=16, patch_size=8, num_labels=3)
    return hf.ViTForImageClassification(config), of_images


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 4, padding_idx=3), nn.Linear(12, 3)
        self.lstm = nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True)

    def forward(self, tokens, mask):
        outputs, _ = self.lstm(self.embed(tokens))
        return self.head(outputs[torch.arange(len(tokens)), mask.sum(1) - 1])


class Seq2Seq(nn.Module):
    """PyTorch's own layers, which put time before the rows."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 3)
        self.body = nn.Transformer(8, 2, 1, 1, 16, dropout=0, batch_first=True, norm_first=True)

    def forward(self, tokens, mask):
        x, causal = self.embed(tokens), self.body.generate_square_subsequent_mask(8)
        return self.head(self.body(x, x, tgt_mask=causal, src_key_padding_mask=mask == 0).mean(1))


def distilbert():
    sizes = {"vocab_size": 20, "dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 16}
    quiet = {"dropout": 0, "attention_dropout": 0, "seq_classif_dropout": 0}
    config = hf.DistilBertConfig(**sizes, **quiet, max_position_embeddings=8, num_labels=3)
    return hf.DistilBertForSequenceClassification(config), of_texts


def gpt2_with_lora():
    sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    quiet = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    base = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **quiet, bos_token_id=0, eos_token_id=0))
    adapters = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, lora_alpha=64)
    return peft.get_peft_model(base, adapters), of_next_tokens


def llama():
    config = hf.LlamaConfig(**SMALL, vocab_size=20, num_key_value_heads=1, tie_word_embeddings=True)
    return hf.LlamaForCausalLM(config), of_next_tokens


ARCHITECTURES = {
    "resnet": resnet,
    "mobilenet": mobilenet,
    "u-net": lambda: (UNet(), of_pixels),
    "vit": vit,
    "lstm": lambda: (Recurrent(), of_tokens),
    "transformer": lambda: (Seq2Seq(), of_tokens),
    "distilbert": distilbert,
    "gpt-2 with lora": gpt2_with_lora,
    "llama": llama,
}
