"""LoRA fine-tuning of DistilGPT2, with each of Shakespeare's speakers as a client.

Only the adapters are sent. It needs `pip install transformers peft`, and downloads the model.
"""

import argparse
import collections
import math
from pathlib import Path

import numpy as np
import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fedweave as fw

NAME, LENGTH = "distilbert/distilgpt2", 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="speeches between blank lines, each under its speaker")
parser.add_argument("--rounds", type=int, default=20)
parser.add_argument("--speakers", type=int, default=4, help="in each round, and held out")
parser.add_argument("--out", default="runs/lora")
options = parser.parse_args()

said = collections.defaultdict(str)
for speech in options.text.read_text(encoding="utf-8").split("\n\n"):
    speaker, _, words = speech.strip().partition(":\n")
    said[speaker] += words + "\n"
tokenizer = AutoTokenizer.from_pretrained(NAME)
pieces = [
    (speaker, tokens[start : start + LENGTH + 1])
    for speaker, tokens in zip(
        said, tokenizer([*said.values()], verbose=False).input_ids, strict=True
    )
    for start in range(0, len(tokens) - LENGTH, LENGTH)
]
speakers, rows = zip(*pieces, strict=True)
data = fw.data.ClientData.from_arrays({"tokens": np.array(rows)}, speakers)
train, others = fw.data.split_clients(data, 0.1)
# A few rows of a few speakers, since a run scores each of its test clients in full.
few = [(s, row) for s in others.client_ids[: options.speakers] for row in others[s]["tokens"][:4]]
speakers, rows = zip(*few, strict=True)
test = fw.data.ClientData.from_arrays({"tokens": np.array(rows)}, speakers)


def loss(module, batch):
    inputs, targets = batch["tokens"][:, :-1], batch["tokens"][:, 1:]
    logits = module(input_ids=inputs).logits.flatten(0, 1)
    losses = torch.nn.functional.cross_entropy(logits, targets.flatten(), reduction="none")
    return losses.view_as(targets).mean(1)


torch.manual_seed(0)
adapters = peft.LoraConfig(r=4, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
module = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), adapters)
model = fw.learning.Model.from_torch(module, loss, data.batch_type, compile=True)
process = fw.learning.fed_avg(model, torch.optim.Adam(module.parameters(), 0.003))

before = math.exp(fw.learning.evaluation(model)(model.params, test.batches(4))["loss"])
sampler = fw.data.samplers.uniform(options.speakers, seed=0)
result = fw.experiment.train(
    process,
    train,
    options.rounds,
    batch_size=2,
    steps=2,
    sampler=sampler,
    test=test,
    seed=0,
    out=options.out,
)
after = math.exp(result.history[-1]["test_loss"])
model.export(result.params).save_pretrained(f"{options.out}/adapter")

trained = sum(array.size for array in model.params.values())
print(f"{trained:,} of {module.num_parameters():,} weights are trained and sent.")
print(f"Perplexity on held-out speakers: {before:.1f} before, and {after:.1f} after.")
