"""The next character of Shakespeare's plays, with each speaker as a client."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fedweave as fw
from fedweave.data import samplers
from reproductions.findings import Finding

LENGTH, EMBEDDING, HIDDEN, ROUNDS = 40, 16, 128, 100


def reproduce(folder):
    data, letters = by_speaker((folder / "tinyshakespeare.txt").read_text("utf-8"))
    train, test = fw.data.split_rows(data, 0.2)
    model = fw.learning.Model(first(letters), loss, data.batch_type)
    process = fw.learning.fed_avg(model, optax.sgd(1.0), optax.adam(0.01))
    options = {"batch_size": 8, "sampler": samplers.uniform(10, 0), "seed": 0, "progress": False}
    result = fw.experiment.train(
        process, train, ROUNDS, test=test, evaluate_every=ROUNDS, **options
    )
    ours, baseline = result.history[-1]["test_loss"], bigram_loss(train, test, letters)
    figures = f"{ours:.3f}", f"Under a bigram's {baseline:.3f}"
    yield Finding("Shakespeare by speaker", "Nats a character", *figures, ours < baseline)


def by_speaker(text):
    """Each speaker's lines in pieces, with `y` a character ahead of `x`; and how many letters."""
    code = {letter: k for k, letter in enumerate(sorted(set(text)))}
    said = collections.defaultdict(str)
    for speech in text.split("\n\n"):
        speaker, _, words = speech.strip().partition(":\n")
        said[speaker] += words + "\n"
    pieces = [
        (speaker, [code[letter] for letter in words[start : start + LENGTH + 1]])
        for speaker, words in said.items()
        for start in range(0, len(words) - LENGTH, LENGTH)
    ]
    owners, rows = zip(*pieces, strict=True)
    columns = {"x": np.array(rows)[:, :-1], "y": np.array(rows)[:, 1:]}
    return fw.data.ClientData.from_arrays(columns, owners), len(code)


def bigram_loss(train, test, letters):
    """Of the pooled training text's pairs of characters, with add-one smoothing."""
    counts = np.ones((letters, letters))
    np.add.at(counts, (train.column("x"), train.column("y")), 1)
    chances = counts / counts.sum(1, keepdims=True)
    return -np.log(chances[test.column("x"), test.column("y")]).mean()


def first(letters):
    rng = np.random.default_rng(0)
    shapes = {
        "input": (EMBEDDING, 3 * HIDDEN),
        "recurrent": (HIDDEN, 3 * HIDDEN),
        "output": (HIDDEN, letters),
    }
    params = {name: rng.normal(scale=s[0] ** -0.5, size=s) for name, s in shapes.items()}
    return params | {"embedding": rng.normal(size=(letters, EMBEDDING)), "bias": np.zeros(letters)}


def loss(params, batch):
    """A gated recurrent unit's mean cross-entropy over each piece."""

    def advance(hidden, inputs):
        new, old = jnp.split(inputs, 3, -1), jnp.split(hidden @ params["recurrent"], 3, -1)
        keep, reset = jax.nn.sigmoid(new[0] + old[0]), jax.nn.sigmoid(new[1] + old[1])
        hidden = keep * hidden + (1 - keep) * jnp.tanh(new[2] + reset * old[2])
        return hidden, hidden

    inputs = params["embedding"][batch["x"].T] @ params["input"]
    _, hidden = jax.lax.scan(advance, jnp.zeros((inputs.shape[1], HIDDEN)), inputs)
    logits = hidden @ params["output"] + params["bias"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"].T).mean(0)
