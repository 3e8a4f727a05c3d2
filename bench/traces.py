#!/usr/bin/env python3
"""Prints a trace of expert choices, for the cache simulator (crates/plan/examples/cache_sim.rs).

    traces.py qwen36|flash-next [--skew 0]    a stand-in's routers, fed its embeddings, on race.py's workload
    traces.py GRANITE_FOLDER                  the real model on Python's own source and manual; needs tokenizers 0.x

The first line gives the experts a layer and how many a token uses. Each further line is one token: `p` if it is read
as part of a prompt or `t` if it is decoded, then its experts, layer after layer. After a decoded token, a line with `w`
gives those of a wrong draft in its place: any token for a stand-in, and for granite the likeliest other one.

For granite, stderr gets how often a guess of each rank is right, when a layer's router is applied two layers early.
"""

import argparse
import importlib
import json
import random
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import standin
from standin import Array

GUESS_DISTANCE = 2

Turn = tuple[list[int], list[int]]  # a prompt and its reply


def print_rows(turns: list[Turn], choices: list[Array]) -> None:
    """Each layer's choices are those of the tokens, and then those of a wrong draft for each."""
    kinds = "".join("p" * len(prompt) + "t" * len(reply) for prompt, reply in turns)
    for kind, row, wrong in zip(kinds, *np.split(np.hstack(choices), 2), strict=True):
        print(kind, *row.tolist())
        if kind == "t":
            print("w", *wrong.tolist())


def top(logits: Array, count: int) -> Array:
    return np.argsort(-logits)[:, :count]


def tokens_of(turns: list[Turn]) -> list[int]:
    return [token for prompt, reply in turns for token in prompt + reply]


def race_turns() -> Iterator[Turn]:
    """As race.py, twice over, with shorter reads."""
    for length, new in 2 * [(1024, 384), *3 * [(32, 384)], (2048, 1), *3 * [(1000, 128)]]:
        prompt = [start + i for start in random.sample(range(300, 240000), 16) for i in range(128)][:length]
        yield prompt, list(range(prompt[-1] + 1, prompt[-1] + 1 + new))


def trace_stand_in(shape: str, skew: float) -> None:
    args = standin.arguments().parse_args([shape, "", "--skew", str(skew)])
    model = standin.SHAPES[shape](args)
    tensors = {
        name: pieces(np.random.default_rng([args.seed, i]))
        for i, (name, _, _, _, pieces) in enumerate(model.tensors)
        if name.endswith(("token_embd.weight", "ffn_gate_inp.weight")) and not name.startswith("per_layer")
    }
    turns = list(race_turns())
    tokens = tokens_of(turns)
    wrong = [random.randrange(300, 248000) for _ in tokens]
    blocks = np.concatenate(list(tensors.pop("token_embd.weight")))[tokens + wrong]
    x = blocks[..., 2:].view(np.int8) * blocks[..., :2].view(np.float16).astype(np.float32)
    routers = [next(iter(pieces)) for pieces in tensors.values()][:-1]  # the last is the draft layer's
    used = int(str(model.meta[f"{model.arch}.expert_used_count"]))
    print(len(routers[0]), used)
    print_rows(turns, [top(x.reshape(len(x), -1) @ router.T, used) for router in routers])


class Granite:
    """The forward pass of a granitemoe checkpoint in BF16, as far as its routers need it."""

    def __init__(self, folder: Path) -> None:
        self.config = json.loads((folder / "config.json").read_text())
        file = np.memmap(folder / "model.safetensors", mode="r")
        start = 8 + int(file[:8].view(np.uint64)[0])
        self.index, self.data = json.loads(file[8:start].tobytes()), file[start:]
        # By rank: guesses at experts that the last token did not use, as a cache's misses are; and the right ones.
        self.guesses, self.right = np.zeros((2, self.config["num_experts_per_tok"]))

    def weight(self, name: str) -> Array:
        entry = self.index[f"model.{name}.weight"]
        halves = self.data[slice(*entry["data_offsets"])].view(np.uint16)
        values: Array = (halves.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])
        return values

    def norm(self, x: Array, name: str) -> Array:
        normed: Array = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"]) * self.weight(name)
        return normed

    def attend(self, scores: Array) -> Array:
        """One head's weights."""
        return softmax(scores)

    def attention(self, x: Array, name: str, length: int) -> Array:
        """Rows past `length` start again at position 0, and see only themselves and the true tokens before them."""
        size = x.shape[1] // self.config["num_attention_heads"]
        q, k, v = ((x @ self.weight(f"{name}.{p}_proj").T).reshape(len(x), -1, size).swapaxes(0, 1) for p in "qkv")
        rows = np.arange(len(x))
        angles = np.outer(rows % length, self.config["rope_theta"] ** -(np.arange(0, size, 2) / size))
        cos, sin = np.cos(angles, dtype=np.float32), np.sin(angles, dtype=np.float32)
        halves = (np.split(heads, 2, -1) for heads in (q, k))
        q, k = (np.concatenate([a * cos - b * sin, b * cos + a * sin], -1) for a, b in halves)
        mask = np.where((rows < rows[:, None] % length) | (rows == rows[:, None]), 0, -np.inf).astype(np.float32)
        group, scale = len(q) // len(k), self.config["attention_multiplier"]
        heads = [self.attend(scale * q[h] @ k[h // group].T + mask) @ v[h // group] for h in range(len(q))]
        out: Array = np.hstack(heads) @ self.weight(f"{name}.o_proj").T
        return out

    def experts(self, x: Array, name: str) -> tuple[Array, Array]:
        logits = x @ self.weight(f"{name}.router.layer").T
        chosen = top(logits, self.config["num_experts_per_tok"])
        shares, out = softmax(np.take_along_axis(logits, chosen, 1)), np.zeros_like(x)
        gate_ups, downs = self.weight(f"{name}.input_linear"), self.weight(f"{name}.output_linear")
        for expert, (gate_up, down) in enumerate(zip(gate_ups, downs, strict=True)):
            rows, ranks = np.nonzero(chosen == expert)
            gate, up = np.split(x[rows] @ gate_up.T, 2, 1)
            out[rows] += shares[rows, ranks, None] * ((gate * (1 + np.tanh(gate / 2)) / 2 * up) @ down.T)
        return out, chosen

    def judge_guesses(self, earlier: Array, layer: str, chosen: Array) -> None:
        router = self.weight(f"{layer}.block_sparse_moe.router.layer")
        guessed = top(self.norm(earlier, f"{layer}.post_attention_layernorm") @ router.T, chosen.shape[1])[1:, :, None]
        is_new = (guessed != chosen[:-1, None]).all(-1)
        self.guesses += is_new.sum(0)
        self.right += (is_new & (guessed == chosen[1:, None]).any(-1)).sum(0)

    def run(self, tokens: list[int], drafts: list[int]) -> tuple[Array, list[Array]]:
        """The last residual, and each layer's choices. `drafts` is empty, or has one in the place of each token."""
        x = self.weight("embed_tokens")[tokens + drafts] * self.config["embedding_multiplier"]
        branch, earlier, choices = self.config["residual_multiplier"], list[Array](), list[Array]()
        for layer in (f"layers.{i}" for i in range(self.config["num_hidden_layers"])):
            x += branch * self.attention(self.norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn", len(tokens))
            out, chosen = self.experts(self.norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.block_sparse_moe")
            if len(earlier) >= GUESS_DISTANCE and not drafts:
                self.judge_guesses(earlier[-GUESS_DISTANCE], layer, chosen)
            earlier.append(x)
            x = x + branch * out
            choices.append(chosen)
        return x, choices

    def choices(self, tokens: list[int]) -> list[Array]:
        logits = np.roll(self.norm(self.run(tokens, [])[0], "norm") @ self.weight("embed_tokens").T, 1, 0)
        logits[np.arange(len(tokens)), tokens] = -np.inf
        return self.run(tokens, logits.argmax(1).tolist())[1]


def softmax(x: Array) -> Array:
    powers: Array = np.exp((x - x.max(-1, keepdims=True)).clip(-60))
    powers /= powers.sum(-1, keepdims=True)
    return powers


def trace_granite(folder: Path) -> None:
    """Conversations of two turns: code is read and prose is the reply, then the reverse or code for both."""
    model = Granite(folder)
    tokenizer = importlib.import_module("tokenizers").Tokenizer.from_file(str(folder / "tokenizer.json"))
    library = Path(sysconfig.get_path("stdlib"))
    sources = [(library / f"{name}.py").read_text() for name in ("argparse", "tarfile", "difflib", "smtplib", "pdb")]

    def passage(text: str, count: int) -> list[int]:
        ids: list[int] = tokenizer.encode(text[random.randrange(len(text) // 2) :][:20000]).ids
        return ids[:count]

    print(model.config["num_local_experts"], model.config["num_experts_per_tok"])
    for number, code in enumerate(sources):
        prose = random.choice([text for text in topics.values() if len(text) > 8000])
        second = prose if number % 2 else code
        turns = [(passage(code, 256), passage(prose, 256)), (passage(second, 256), passage(code, 256))]
        print_rows(turns, model.choices(tokens_of(turns)))
    shares = " ".join(f"{share:.2f}" for share in model.right / model.guesses)
    print(f"right guesses by rank: {shares}; in all {model.right.sum() / model.guesses.sum():.2f}", file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--skew", type=float, default=1, help="as for standin.py")
    parser.add_argument("--seed", type=int, default=1, help="picks the prompts")
    args = parser.parse_args()
    random.seed(args.seed)
    if args.model in standin.SHAPES:
        trace_stand_in(args.model, args.skew)
    else:
        trace_granite(Path(args.model))
