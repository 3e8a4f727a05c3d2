#!/usr/bin/env python3
"""Whether the planner tells the truth on this machine's card. Nothing else should run meanwhile.

    plans.py --esker BIN --out DIR [--models NAME=FILE...] [--parts PART...] [--cases CASE...]

Parts, run in the order given:
    stages   the tiny models' logits over one to four stages on one card, which does not test separate cards
    speeds   a probe and a start for each case, and from them: predictions within 15% of the measurement; no read
             10% longer than a longer one, in the cases that say `ladder`; and no phase 5% slower for pinning more.
             A case is shown and run again, at most twice, if a probe after it finds the cores 10% faster or slower
    sweep    the automatic plan within 5% of the best of `esker bench --sweep`
    disk     the file named `disk` under both caps, which is kept out of the system's cache all the while

Exits with 1 if any of that does not hold. DIR gets plans.log, with every command and its output.
"""

import argparse
import json
import os
import re
import resource
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean

from jobs import Finished, Jobs

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
PARTS = ["stages", "speeds", "sweep", "disk"]
LOGIT_TOLERANCE, PREDICTION_ERROR, CLIFF, NOISE = 0.05, 0.15, 1.1, 1.05
DRIFT, TRIES = 1.1, 3
READS = [128, 1024, 8192]
LADDER = [16, 17, 32, 64, 128, 256, 512, 1024, 2048, 4096]
DISK_CAPS = {"vram_mib": 12000, "peak_ram_mib": 24000}

Figures = dict[str, float]


@dataclass
class Case:
    model: str
    flags: str
    threads: int = 8


CAP = "--vram-mib 12000"
SLICE = "--sms 32 --link-gbs 12"
CASES = {
    "vram-ladder": Case("qwen36", ""),
    "12gb-ladder": Case("qwen36", CAP),
    "6gb": Case("qwen36", "--vram-mib 6000"),
    "3-threads": Case("qwen36", CAP, threads=3),
    "link-25": Case("qwen36", f"{CAP} --link-gbs 25"),
    "link-6": Case("qwen36", f"{CAP} --link-gbs 6"),
    "28-sms": Case("qwen36", f"{CAP} --link-gbs 25 --sms 28"),
    "pin-0": Case("qwen36", f"{CAP} --pin-gib 0"),
    "pin-1": Case("qwen36", f"{CAP} --pin-gib 1"),
    "pin-4": Case("qwen36", f"{CAP} --pin-gib 4"),
    "pin-9": Case("qwen36", f"{CAP} --pin-gib 9"),
    "flash-24gb": Case("flash-next", "--vram-mib 24000"),
    "flash-12gb": Case("flash-next", CAP),
    "flash-pin-31": Case("flash-next", f"{CAP} --pin-gib 31"),
    "slice": Case("qwen36", SLICE),
    "slice-12gb": Case("qwen36", f"{CAP} {SLICE}"),
    "slice-pin-11": Case("qwen36", f"{CAP} {SLICE} --pin-gib 11"),
    "flash-slice": Case("flash-next", SLICE),
    "flash-slice-12gb": Case("flash-next", f"{CAP} {SLICE}"),
}
MORE_AND_MORE_PINNED = ["pin-0", "pin-1", "pin-4", "pin-9", "12gb-ladder"]


class Trial:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.jobs, self.holds = args, Jobs(args.out / "plans.log"), True
        self.models = dict(pair.split("=", 1) for pair in args.models)
        self.end = time.monotonic() + args.total_seconds

    def esker(self, *words: str | int | Path, flags: str) -> Finished:
        finished = self.jobs.run([self.args.esker, *words, *flags.split()], self.end)
        if finished.problem:
            raise RuntimeError(f"{flags}: {finished.problem}")
        return finished

    def bench(self, case: Case, flags: str) -> Finished:
        usual = f"--gpus 0 --spec 0 --context {self.args.context} --threads {case.threads}"
        return self.esker("bench", self.models[case.model], flags=f"{usual} {case.flags} {flags}")

    def say(self, holds: bool, line: str) -> None:
        self.holds &= holds
        print(f"{'ok    ' if holds else 'FAILED'} {line}", flush=True)

    def stages(self) -> None:
        def score(answers: Path) -> None:
            model, differences = FIXTURES / f"{answers.name.split('.')[0]}.gguf", []
            plan = json.loads(self.esker("plan", model, flags="--gpus 0 --json --threads 2").stdout)
            for count in range(1, min(4, plan["stages"][0]["layers"][1]) + 1):
                flags = f"--json --threads 2 --gpus {','.join('0' * count)} --expert-cache 5"
                for span in 37, 16:
                    figures = self.esker("score", model, "--against", answers, flags=f"{flags} --prefill {span}")
                    differences.append(json.loads(figures.stdout)["largest_difference"])
            line = f"{model.stem}, 1 to {len(differences) // 2} stages: largest difference {max(differences):.4f}"
            self.say(max(differences) <= LOGIT_TOLERANCE, line)

        list(ThreadPoolExecutor().map(score, sorted(FIXTURES.glob("*.answers.safetensors"))))

    def probe_cores(self, case: Case) -> float:
        """The mean of their speeds. The next start predicts from this probe."""
        lesser = " ".join(re.findall(r"--(?:sms|link-gbs) \S+", case.flags))
        rig = json.loads(self.esker("probe", flags=f"--gpus 0 --threads {case.threads} {lesser}").stdout)
        return geometric_mean([*rig["cpu"]["per_core"].values(), rig["ram"]["staging_gbs"]])

    def measure_steadily(self, name: str) -> Figures:
        """A shared machine's cores can change their speed by half within seconds. Only the probes decide on a retry."""
        case, reads = CASES[name], ",".join(map(str, sorted({*READS, *(LADDER if "ladder" in name else [])})))
        flags = f"--json --runs {self.args.runs} --decode {self.args.decode} --read {reads}"
        after = self.probe_cores(case)
        for tries_left in reversed(range(TRIES)):
            figures: Figures = json.loads(self.bench(case, flags).stdout)
            if "--vram-mib" not in case.flags:
                break
            before, after = after, self.probe_cores(case)
            if max(before / after, after / before) <= DRIFT:
                break
            outcome = f"so this is run again: {with_errors(figures)}" if tries_left else "but this last try counts"
            print(f"drift  {name}: the cores' speed changed by {after / before - 1:+.0%}, {outcome}", flush=True)
        return figures

    def speeds(self) -> None:
        measured: dict[str, Figures] = {}
        for name in self.args.cases:
            figures = measured[name] = self.measure_steadily(name)
            self.judge_predictions(name, figures)
            if "ladder" in name:
                self.judge_ladder(name, figures)
        for less, more in pairwise(name for name in MORE_AND_MORE_PINNED if name in measured):
            gains = {key: measured[more][key] / measured[less][key] for key in speeds_in(measured[less])}
            line = ", ".join(f"{key} × {gain:.2f}" for key, gain in gains.items())
            self.say(NOISE * min(gains.values()) >= 1, f"from {less} to {more}: {line}")

    def judge_predictions(self, name: str, figures: Figures) -> None:
        self.say(max(map(abs, errors_in(figures).values())) <= PREDICTION_ERROR, f"{name}: {with_errors(figures)}")

    def judge_ladder(self, name: str, figures: Figures) -> None:
        times = {tokens: 1000 * tokens / figures[key] for tokens in LADDER if (key := f"read_{tokens}_tps") in figures}
        worst = max(times[tokens] / times[longer] for tokens in times for longer in times if longer > tokens)
        line = ", ".join(f"{tokens}: {milliseconds:.1f}" for tokens, milliseconds in times.items())
        self.say(worst <= CLIFF, f"{name}: at most {worst:.2f} times as long as a longer read; in ms {line}")

    def sweep(self) -> None:
        report = self.bench(CASES[self.args.swept], f"--sweep --runs {self.args.runs}").stdout
        rows = [line for line in report.splitlines() if line.startswith("--gpus")]
        seconds = [float(re.findall(r"([\d.]+) \(", row)[-1]) for row in rows]
        line = f"{self.args.swept}: the automatic plan takes {seconds[0] / min(seconds):.3f} times the best's time"
        self.say(len(rows) > 1 and seconds[0] <= NOISE * min(seconds), "\n".join([line, *rows]))

    def disk(self) -> None:
        done, blocks = threading.Event(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock

        def evict() -> None:
            with open(self.models["disk"], "rb") as file:
                while not done.wait(0.2):
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        # The start times the disk, which must have finished writing the file by then.
        os.sync()
        threading.Thread(target=evict, daemon=True).start()
        try:
            case = Case("disk", f"--vram-mib {DISK_CAPS['vram_mib']} --ram-mib {DISK_CAPS['peak_ram_mib']}")
            figures = json.loads(self.bench(case, "--json --runs 1 --decode 48 --read 1024").stdout)
        finally:
            done.set()
        read_gb = (resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock - blocks) * 512 / 1e9
        is_inside = all(figures[key] <= cap for key, cap in DISK_CAPS.items())
        self.say(is_inside and read_gb > 0, f"disk: {read_gb:.1f} GB came from it; {json.dumps(figures)}")

    def play(self) -> bool:
        for part in self.args.parts:
            start = time.monotonic()
            try:
                getattr(self, part)()
            except KeyError as missing:
                self.say(False, f"{part}: there is no {missing}; see --models")
            except (OSError, RuntimeError) as error:
                self.say(False, f"{part}: {error}")
            print(f"{part}: {time.monotonic() - start:.0f} s", flush=True)
        return self.holds


def speeds_in(figures: Figures) -> list[str]:
    return [key for key in ["decode_tps", *(f"read_{tokens}_tps" for tokens in READS)] if key in figures]


def errors_in(figures: Figures) -> Figures:
    return {key: figures[f"predicted_{key}"] / figures[key] - 1 for key in speeds_in(figures)}


def with_errors(figures: Figures) -> str:
    return ", ".join(f"{key} {figures[key]:.0f} (predicted {error:+.0%})" for key, error in errors_in(figures).items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    option = parser.add_argument
    option("--esker", type=Path, required=True)
    option("--out", type=Path, required=True)
    option("--models", nargs="+", default=[], metavar="NAME=FILE", help="from standin.py: qwen36, flash-next and disk")
    option("--parts", nargs="+", choices=PARTS, default=PARTS)
    option("--cases", nargs="+", choices=CASES, default=list(CASES), help="of `speeds`")
    option("--swept", choices=CASES, default="12gb-ladder", help="the case of `sweep`")
    option("--runs", type=int, default=7, help="short reads differ by a fifth, with their text")
    option("--decode", type=int, default=128, help="tokens in each run")
    option("--context", type=int, default=32768)
    option("--total-seconds", type=float, default=1800, help="what is left undone by then is reported as failed")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    trial = Trial(args)
    try:
        return 0 if trial.play() else 1
    finally:
        trial.jobs.stop()


if __name__ == "__main__":
    sys.exit(main())
