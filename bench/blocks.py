#!/usr/bin/env python3
"""How often a block cache would hit on a real model, whose own attention stands in for an indexer.

    blocks.py GRANITE_FOLDER        needs tokenizers 0.x

In each layer, each of a text's last tokens chooses the blocks that get most of its heads' attention. The shares that it
chooses and that the cache holds are Flash-Next's at a depth of 131,072. Only blocks that would lie in RAM count.
"""

import argparse
import importlib
import sysconfig
from collections import OrderedDict
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from standin import Array
from traces import Granite, top

TOKENS, DECODED, BLOCK_TOKENS = 4096, 256, 4
BLOCKS = TOKENS // BLOCK_TOKENS
CHOSEN, CACHED, IN_RAM = BLOCKS // 64, BLOCKS // 6, 7 * BLOCKS // 8


class Watched(Granite):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.found = self.wanted = 0
        self.weights = np.zeros((DECODED, TOKENS))

    def attend(self, scores: Array) -> Array:
        weights = super().attend(scores)
        self.weights += weights[-DECODED:]
        return weights

    def attention(self, x: Array, name: str, length: int) -> Array:
        self.weights[:] = 0
        out = super().attention(x, name, length)
        cache = OrderedDict[int, None]()
        for chosen in top(self.weights.reshape(DECODED, BLOCKS, BLOCK_TOKENS).sum(-1), CHOSEN):
            for block in chosen[chosen < IN_RAM].tolist():
                self.found, self.wanted = self.found + (block in cache), self.wanted + 1
                cache[block] = None
                cache.move_to_end(block)
            while len(cache) > CACHED:
                cache.popitem(last=False)
        return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    tokenizer = importlib.import_module("tokenizers").Tokenizer.from_file(str(folder / "tokenizer.json"))
    code = (Path(sysconfig.get_path("stdlib")) / "argparse.py").read_text()
    for name, text in ("code", code), ("prose", max(topics.values(), key=len)):
        model = Watched(folder)
        model.run(tokenizer.encode(text).ids[:TOKENS], [])
        in_ram = model.wanted / (DECODED * CHOSEN * model.config["num_hidden_layers"])
        print(f"{name}: {in_ram:.0%} of the chosen blocks lie in RAM; {model.found / model.wanted:.0%} of those hit")


if __name__ == "__main__":
    main()
