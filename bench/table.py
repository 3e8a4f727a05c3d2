#!/usr/bin/env python3
"""Times what the n-gram table's disk adds to reading and to decoding, on a `flash-next` stand-in. Needs Linux.

    table.py --table SHARD --start 'esker serve MODEL --port 8080 --spec 0' [--port 8080]

`standin.py --table-in FOLDER` puts the table on a disk while the rest lies in RAM. Each text is run twice: with its
rows on the disk, and then with them in the table's cache. The texts are random, so no row repeats, as many do in prose.
Prints a line of JSON for the disk, and one for each length. Times are milliseconds.
"""

import argparse
import json
import mmap
import multiprocessing
import os
import random
import statistics
import time

from client import complete, fresh, serving

PAGE, SECONDS = 4096, 0.3


def count_reads(path: str, start: float) -> int:
    """Of random pages, round the system's cache, for `SECONDS` from `start`."""
    file, page, count = os.open(path, os.O_RDONLY | os.O_DIRECT), mmap.mmap(-1, PAGE), 0
    pages = os.fstat(file).st_size // PAGE
    time.sleep(max(start - time.monotonic(), 0))
    while time.monotonic() < start + SECONDS:
        count += os.preadv(file, [page], PAGE * random.randrange(pages)) == PAGE
    os.close(file)
    return count


def reads_a_second(path: str, readers: int) -> float:
    """Threads would measure the interpreter's lock, so each reader is a process."""
    with multiprocessing.get_context("fork").Pool(readers) as pool:
        start = time.monotonic() + SECONDS
        return sum(pool.starmap(count_reads, [(path, start)] * readers, chunksize=1)) / SECONDS


def compare(base: str, read: int, new: int, runs: int) -> dict[str, float]:
    """Another first token keeps the conversation cache out of it. Both passes find the experts of another text."""
    texts, key = [fresh(read) for _ in range(runs)], "predicted_per_token_ms" if new > 1 else "prompt_ms"
    cold, warm = (
        statistics.median(complete(base, [first, *text[1:]], new).timings[key] for text in texts) for first in (7, 8)
    )
    return {"on_disk": round(cold, 3), "in_cache": round(warm, 3), "share": round(1 - warm / cold, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--start", required=True, help="command that starts the server")
    parser.add_argument("--table", required=True, help="the file that holds the table")
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--reads", type=int, nargs="+", default=[1024], help="lengths of prompts")
    parser.add_argument("--new", type=int, default=48, help="tokens generated to time decoding")
    parser.add_argument("--runs", type=int, default=3, help="the cache holds the rows of about 16,000 tokens")
    args = parser.parse_args()
    with open(args.table, "rb") as table:
        os.fsync(table.fileno())
        os.posix_fadvise(table.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    speeds = {readers: round(reads_a_second(args.table, readers)) for readers in (1, 16, 128)}
    print(json.dumps({"what": "the disk", "one_read": round(1000 / speeds[1], 3), "reads_a_second": speeds}))
    with serving(args.start, args.port) as base:
        complete(base, fresh(max(args.reads)), 8)
        print(json.dumps({"what": "a decoded token"} | compare(base, 16, args.new, args.runs)), flush=True)
        for read in args.reads:
            print(json.dumps({"what": f"a read of {read}"} | compare(base, read, 1, args.runs)), flush=True)


if __name__ == "__main__":
    main()
