#!/usr/bin/env python3
"""Times any OpenAI-compatible server on a stand-in model, from the client's side. Needs only Python.

    race.py [--port 8080] [--depth 16384] [--long 8192] [--new 384] [--runs 3] [--start 'COMMAND']

Prompts are runs of 128 token ids from random starts, sent to /v1/completions. Each reply must count on from its prompt.
--start runs the server, waits for /health and stops it afterwards. Prints one line of JSON, with medians
and, in percent of each, the range of its runs.
"""

import argparse
import json
import random
import shlex
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from functools import partial

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--port", type=int, default=8080)
parser.add_argument("--depth", type=int, default=16384, help="tokens of conversation before the agent turns")
parser.add_argument("--long", type=int, default=8192, help="tokens in the long prompt")
parser.add_argument("--new", type=int, default=384, help="tokens generated to time decoding")
parser.add_argument("--runs", type=int, default=3)
parser.add_argument("--reads-only", action="store_true", help="for a server that is set up to read and decodes slowly")
parser.add_argument("--start", help="command that starts the server")
args = parser.parse_args()
base = f"http://127.0.0.1:{args.port}"
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fresh(count: int) -> list[int]:
    starts = [random.randrange(300, 240000) for _ in range(0, count, 128)]
    return [start + i for start in starts for i in range(128)][:count]


def complete(prompt: list[int], count: int) -> tuple[float, float, list[int]]:
    """Returns the seconds to the first and to the last piece of text, and the tokens generated."""
    body = {"model": "stand-in", "prompt": prompt, "max_tokens": count, "temperature": 0, "stream": True}
    request = urllib.request.Request(
        base + "/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    text, times, start = "", [], time.perf_counter()
    with opener.open(request, timeout=600) as reply:
        for line in reply:
            if line.startswith(b"data: {"):
                piece = "".join(choice["text"] for choice in json.loads(line[6:])["choices"])
                if piece:
                    text += piece
                    times.append(time.perf_counter() - start)
    expected = list(range(prompt[-1] + 1, prompt[-1] + 1 + count))
    if text != "".join(f" w{token}" for token in expected):
        sys.exit(f"wrong reply after token {prompt[-1]}: {text[:80]!r} ... {text[-40:]!r}")
    return times[0], times[-1], expected


def median(name: str, measure: Callable[[], float]) -> dict[str, float]:
    samples = [measure() for _ in range(args.runs)]
    middle = statistics.median(samples)
    return {name: middle, f"{name}_spread": 100 * (max(samples) - min(samples)) / middle}


def decode() -> float:
    first, last, _ = complete(fresh(32), args.new)
    return float(args.new - 1) / (last - first)


def read(count: int) -> float:
    return count / complete(fresh(count), 1)[0]


def agent_turn(history: list[int]) -> float:
    """A tool result of about 1,000 tokens on top of a known conversation, then a 128-token answer."""
    history += fresh(random.randrange(900, 1100))
    _, last, answer = complete(history, 128)
    history += answer
    return last


def measure() -> dict[str, float]:
    complete(fresh(1024), 1 if args.reads_only else args.new)  # warms the expert cache
    figures = {} if args.reads_only else median("decode_tps", decode)
    for count in (128, 1024, args.long):
        figures |= median(f"read_{count}_tps", partial(read, count))
    if args.reads_only:
        return figures
    history = fresh(args.depth)
    history += complete(history, 1)[2]
    return figures | median("agent_turn_ms", lambda: 1000 * agent_turn(history))


def wait_until_ready(server: subprocess.Popen[bytes]) -> float:
    start = time.perf_counter()
    while server.poll() is None and time.perf_counter() - start < 600:
        try:
            opener.open(base + "/health", timeout=5).close()
            return time.perf_counter() - start
        except OSError:
            time.sleep(0.05)
    sys.exit("the server did not come up")


server = args.start and subprocess.Popen(shlex.split(args.start), stdout=sys.stderr)
try:
    result = {"start_s": wait_until_ready(server)} if server else {}
    print(json.dumps({key: round(value, 1) for key, value in (result | measure()).items()}))
finally:
    if server:
        server.terminate()
        server.wait()
