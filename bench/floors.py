#!/usr/bin/env python3
"""How near a read comes to the floor that its missing experts set, and the link and the cores to their ceilings.

    esker bench MODEL --vram-mib 12000 --spec 0 --decode 0 --trace 2>&1 | floors.py --link-gbs 12 ...

In the floor the link is always busy. So are the cores, but for the time that the card's dense matrices take. The cores
get each layer's least used experts. One takes them as long as a plain read of its bytes or as its plain products,
whichever is longer. esker-cpu's example `expert_speed` measures the cores' ceilings, and ceilings.cu the card's.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import median


@dataclass
class Layer:
    format: str
    weights: int  # of an expert, like its bytes
    bytes: int
    missing: list[int]  # uses, by expert
    copied: int = 0
    on_cores: list[int] = field(default_factory=list)  # uses, by expert and part
    core_us: int = 0
    multiplying_us: int = 0


@dataclass
class Read:
    tokens: int
    us: int
    layers: list[Layer]


@dataclass
class Ceilings:
    link_gbs: float
    dense_us: float
    ram_gbs: float
    core_gmacs: float
    decoding_us: dict[str, float]

    def link_us(self, layer: Layer, experts: int) -> float:
        return experts * layer.bytes / self.link_gbs / 1e3

    def core_us(self, layer: Layer, uses: int, decodes: bool) -> float:
        arithmetic = uses * layer.weights / self.core_gmacs / 1e3 + (self.decoding_us[layer.format] if decodes else 0)
        return max(layer.bytes / self.ram_gbs / 1e3, arithmetic)

    def floor_us(self, read: Read, decodes: bool) -> float:
        def of(layer: Layer) -> float:
            each = (self.core_us(layer, uses, decodes) for uses in sorted(layer.missing))
            ends = accumulate(each, initial=self.dense_us * read.tokens / len(read.layers))
            return min(max(end, self.link_us(layer, len(layer.missing) - taken)) for taken, end in enumerate(ends))

        return sum(map(of, read.layers))


def reads_in(lines: Iterable[str]) -> Iterator[Read]:
    layers: list[Layer] = []
    for line in lines:
        kind, fields = line.split(" ")[0], dict(re.findall(r"(\w+)=(\[.*?\]|\S+)", line))
        if kind == "Measuring":
            layers = []
        elif kind == "routed":
            missing = json.loads(fields["missing"])
            layers.append(Layer(fields["format"], int(fields["weights"]), int(fields["bytes"]), missing))
        elif kind == "link":
            layers[-1].copied = int(fields["guessed"]) + int(fields["asked"])
        elif kind == "cores":
            layers[-1].on_cores += json.loads(fields["uses"])
            layers[-1].core_us += int(fields["us"])
            layers[-1].multiplying_us += int(fields["multiplying_us"])
        elif kind == "read" and layers:
            yield Read(int(fields["tokens"]), int(fields["us"]), layers)
            layers = []


def figures(read: Read, ceilings: Ceilings) -> dict[str, float]:
    """By heading, which gives the unit."""
    all_figures = {"ms": read.us / 1e3}
    multiplying = sum(layer.multiplying_us for layer in read.layers)
    for name, decodes in ("plain", False), ("with decoding", True):
        floor = ceilings.floor_us(read, decodes)
        least = sum(ceilings.core_us(layer, uses, decodes) for layer in read.layers for uses in layer.on_cores)
        all_figures[f"floor {name}, ms"] = floor / 1e3
        all_figures[f"times the floor {name}"] = read.us / floor
        all_figures[f"cores' kernels, % of the ceiling {name}"] = 100 * least / max(multiplying, 1)
    busy = {
        "link's experts": sum(ceilings.link_us(layer, layer.copied) for layer in read.layers),
        "cores' kernels": multiplying,
        "cores' sums": sum(layer.core_us for layer in read.layers) - multiplying,
    }
    return all_figures | {f"{name}, % of the time": 100 * us / read.us for name, us in busy.items()}


def main() -> int:
    def by_format(text: str) -> dict[str, float]:
        return {name: float(us) for name, us in (pair.split("=") for pair in text.split(","))}

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    option = parser.add_argument
    option("--link-gbs", type=float, required=True)
    option("--dense-us", type=float, required=True, help="of a token's dense products, at the card's ceiling")
    option("--ram-gbs", type=float, required=True, help="the cores' plain read")
    option("--core-gmacs", type=float, required=True, help="their plain products")
    option("--decoding-us", type=by_format, required=True, help="of an expert by its gate's format, as Q4_K=2.6,...")
    ceilings, reads = Ceilings(**vars(parser.parse_args())), list(reads_in(sys.stdin))
    if not reads:
        parser.error("the input has no read that missed experts; give esker bench --trace and a cap on VRAM")
    if unknown := {layer.format for read in reads for layer in read.layers} - set(ceilings.decoding_us):
        parser.error(f"--decoding-us lacks {', '.join(sorted(unknown))}")
    for tokens in sorted({read.tokens for read in reads}):
        runs = [figures(read, ceilings) for read in reads if read.tokens == tokens]
        print(f"{tokens} tokens, the median of {len(runs)} and the range")
        for heading in runs[0]:
            values = [run[heading] for run in runs]
            print(f"{median(values):9.2f}  {heading} ({min(values):.2f} to {max(values):.2f})")
    return 0


if __name__ == "__main__":
    sys.exit(main())
