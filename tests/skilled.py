"""A tiny model that knows a toy language. A random one predicts nearly nothing, and so has nothing to forget."""

import random

import torch

from moe_ft import load_examples
from moe_ft.engine.runner import Runner
from tests.tiny import tiny_model, tiny_tokenizer

_SUBJECTS = ["the fox", "a hen", "my dog", "one cat", "that owl", "his ram"]
_VERBS = ["sees", "likes", "finds", "hunts", "meets"]


def sentence(rng):
    return f"{rng.choice(_SUBJECTS)} {rng.choice(_VERBS)} {rng.choice(_SUBJECTS)}."


def language_rows(count, seed):
    """Plain text, and requests that are answered in the same language."""
    rng = random.Random(seed)
    return [
        {"text": " ".join(sentence(rng) for _ in range(3))}
        if number % 2
        else {"prompt": sentence(rng), "completion": f"{sentence(rng)} {sentence(rng)}"}
        for number in range(count)
    ]


def save_skilled(folder):
    model, tokenizer = tiny_model(hidden_size=64), tiny_tokenizer()
    examples, runner = load_examples(language_rows(1200, 0), tokenizer), Runner(model)
    optimizer = torch.optim.Adam(model.parameters())
    for start in range(0, len(examples), 8):
        # A low and falling rate, so that every CPU's rounding ends in nearly the same model.
        optimizer.param_groups[0]["lr"] = 3e-3 * (1 - start / len(examples))
        batch = runner.batch(examples[start : start + 8])
        hidden, head = runner.forward(batch)
        (head.cross_entropy(hidden, batch.targets) / len(batch.targets)).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return folder
