#!/usr/bin/env python3
"""Grows one conversation on a stand-in, and times reading and decoding at each depth. Needs only Python.

    depth.py --start 'esker serve MODEL --port 8080 --vram-mib 12000' [--port 8080] [--depths 4096 131072 250000]

Each reply must count on from its prompt. At each depth one reply follows the read at once, and further ones follow
32 new tokens each. Those are the same at every depth, since replies differ in their misses. Prints a line of JSON for
each depth, with the most VRAM taken so far.
"""

import argparse
import json
import statistics

import vram
from client import complete, fresh, serving


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--start", required=True, help="command that starts the server")
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--depths", type=int, nargs="+", default=[4096, 131072, 250000])
    parser.add_argument("--new", type=int, default=256, help="tokens in a reply")
    parser.add_argument("--runs", type=int, default=5, help="further replies, whose median is given")
    args = parser.parse_args()
    with vram.watching() as taken_mib, serving(args.start, args.port) as base:
        history: list[int] = []
        openings = [fresh(32) for _ in range(args.runs)]
        for depth in args.depths:
            history += fresh(max(depth - len(history), 0))
            reply = complete(base, history, args.new)
            history += reply.tokens
            speeds = {
                "read_tps": reply.timings["prompt_per_second"],
                "first_decode_tps": reply.timings["predicted_per_second"],
            }
            further = []
            for opening in openings:
                history += opening
                reply = complete(base, history, args.new)
                history += reply.tokens
                further.append(reply.timings["predicted_per_second"])
            speeds["decode_tps"] = statistics.median(further)
            rounded = {name: round(speed, 1) for name, speed in speeds.items()}
            print(json.dumps({"depth": depth, **rounded, "peak_vram_mib": max(taken_mib, default=0)}), flush=True)


if __name__ == "__main__":
    main()
