#!/usr/bin/env python3
"""One round on a machine with an NVIDIA card: checks, the race against llama.cpp, a table. Needs only numpy.

    round.py --esker BIN --peer BIN --peer-avx2 BIN --out DIR [--parts PART...] [--rows ROW...] [--runs NAME...]

Parts, run in the order given. One that fails or runs out of time does not stop the rest.
    answers     the tiny models' logits, read whole, in spans of 37 and singly, with all, some and no experts cached
    pictures    the same after one picture and after two, with the tower on the card
    kernels     every kernel against the reference, on this card's own path and on those of older cards
    formats     every block format on each of those paths, with all experts cached and with the cores taking misses
    depth       sparse attention after 40,000 tokens, with its pages on the card, over the link and on the cores
    layers      each layer of an 8-layer stand-in against the reference
    bits        its logits with few experts cached and all misses over the link, against those with all cached
    sanitizer   compute-sanitizer's memcheck and racecheck on a short reply of a 4-layer stand-in, and on pictures
    race        race.py on both engines

Rows of the race, and the runs in each (the names without "esker" are the peer's variants):
    vram        esker, esker-drafts, plain, wide, drafts
    24gb        esker, esker-drafts, plain, drafts, wide (flash-next only)
    12gb        esker, esker-drafts, esker-pin1, plain, drafts, ncmoe, wide
    cpu         esker, plain, wide, no-fa

DIR gets round.md, round.json and round.log, brought up to date after each command.
"""

import argparse
import json
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import contest
from client import fresh
from jobs import Command, Finished, Jobs, last_lines
from seeing import write_seeing_copy

BENCH = Path(__file__).resolve().parent
FIXTURES = BENCH.parent / "tests" / "fixtures"
LOGIT_TOLERANCE = 0.05
FORMATS = ["Q4_K", "Q5_K", "Q6_K", "Q8_0", "Q4_0", "F16", "BF16", "F32"]
SANITIZERS = ["memcheck", "racecheck"]
PARTS = ["answers", "pictures", "kernels", "formats", "depth", "layers", "bits", "sanitizer", "race"]

Verdict = tuple[bool, str]


@dataclass
class Check:
    part: str
    name: str
    passed: bool
    detail: str
    seconds: float


def judge_errors(finished: Finished) -> Verdict:
    errors = re.findall(
        r"(?:prompt|decode|worst cell) +([\d.]+)%", "\n".join(re.findall("(?m)^ok .*", finished.stdout))
    )
    if not errors:
        return False, f"no result in: {last_lines(finished.stdout)}"
    return True, f"largest RMS error {max(map(float, errors)):.3f}%"


def judge_logits(finished: Finished) -> Verdict:
    figures = json.loads(finished.stdout)
    return figures["largest_difference"] <= LOGIT_TOLERANCE, f"largest difference {figures['largest_difference']:.4f}"


def judge_sanitizer(finished: Finished) -> Verdict:
    clean = "ERROR SUMMARY: 0 errors", "RACECHECK SUMMARY: 0 hazards"
    return any(summary in finished.stdout for summary in clean), last_lines(finished.stdout)


class Round:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.jobs = args, Jobs(args.out / "round.log")
        self.end = time.monotonic() + args.total_seconds
        self.rows = contest.rows_for(args.model)
        self.checks: list[Check] = []
        self.races: dict[str, list[contest.Run]] = {}
        self.saving = threading.Lock()
        self.writer = ThreadPoolExecutor(1)
        self.stand_ins: dict[int | None, Future[Path]] = {}
        self.machine = self.describe_machine()

    def deadline(self) -> float:
        return float(min(self.end, time.monotonic() + self.args.part_seconds))

    def describe_machine(self) -> str:
        query = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        card = self.jobs.run(query, self.deadline())
        cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        names = ["no card" if card.problem else card.stdout.strip(), cpu[1] if cpu else "unknown CPU"]
        return f"{self.args.model}; {'; '.join(names)}; {self.args.threads} threads"

    def stand_in(self, layers: int | None) -> Future[Path]:
        if layers not in self.stand_ins:
            self.stand_ins[layers] = self.writer.submit(self.write_stand_in, layers)
        return self.stand_ins[layers]

    def write_stand_in(self, layers: int | None) -> Path:
        if self.args.file and layers is None:
            return Path(self.args.file)
        path: Path = self.args.work / f"{self.args.model}-{layers or 'full'}.gguf"
        if not path.exists():
            draft = path.with_suffix(".incomplete")
            fewer = [f"--layers={layers}"] if layers else []
            command: Command = [sys.executable, BENCH / "standin.py", self.args.model, draft, *fewer]
            if problem := self.jobs.run(command, self.end).problem:
                draft.unlink(missing_ok=True)
                raise RuntimeError(f"could not write {path}: {problem}")
            draft.rename(path)
        return path

    def check(self, part: str, commands: dict[str, Command], judge: Callable[[Finished], Verdict]) -> None:
        if not commands:
            raise RuntimeError("nothing to check")
        deadline = self.deadline()

        def run(name: str) -> None:
            finished = self.jobs.run(commands[name], deadline)
            passed, detail = (False, finished.problem) if finished.problem else judge(finished)
            self.checks.append(Check(part, name, passed, detail, finished.seconds))
            self.save()

        pool = ThreadPoolExecutor(self.args.jobs)
        list(pool.map(run, commands))

    def on_card(self, command: str, *words: str | int | Path) -> Command:
        """Naming the card makes its absence an error, not a run on the cores."""
        return [self.args.esker, command, *words, "--gpus", self.args.gpus, "--threads", 2]

    def answers(self) -> None:
        spans = {"whole": 4096, "37": 37, "1": 1}
        caches: dict[str, list[str]] = {"all": [], "some": ["--expert-cache", "8"], "none": ["--expert-cache", "0"]}
        models = [
            (model, answers)
            for answers in sorted(FIXTURES.glob("*.answers.safetensors"))
            for model in sorted(FIXTURES.glob("*.gguf"))
            if re.fullmatch(rf"{answers.name.split('.')[0]}(-.*-00001-of-\d+)?", model.stem)
            and (not self.args.families or answers.name.split(".")[0] in self.args.families)
        ]
        # Models vary fastest, so that the commands running at one time compile different kernels.
        commands = {
            f"{model.stem}, span {span}, {cache} cached": self.on_card(
                "score", model, "--against", answers, "--json", "--prefill", rows, *flags
            )
            for cache, flags in caches.items()
            for span, rows in spans.items()
            for model, answers in models
        }
        self.check("answers", commands, judge_logits)

    def score_pictures(self, family: str, *flags: str) -> Command:
        """The text has two pictures, and every token's logits are compared."""
        model, folder = self.args.work / f"{family}-seeing.gguf", FIXTURES / "pictures"
        write_seeing_copy(FIXTURES / f"{family}.gguf", model)
        files: Command = [
            "--against",
            folder / f"{family}.answers.safetensors",
            "--mmproj",
            folder / "mmproj-tiny.gguf",
        ]
        pictures: Command = ["--image", folder / "wide.png", "--image", folder / "tall.png", "--image-min-tokens", 4]
        return self.on_card("score", model, *files, *pictures, "--json", *flags)

    def pictures(self) -> None:
        def judge(finished: Finished) -> Verdict:
            return judge_logits(finished) if "Vision: on card" in finished.stderr else (False, "not on the card")

        families = [it for it in ("qwen35", "qwen35moe", "qwen4exp") if it in (self.args.families or [it])]
        ways = ["--prefill 4096", "--prefill 16 --expert-cache 8"]
        commands = {f"{it}, {way}": self.score_pictures(it, *way.split()) for way in ways for it in families}
        self.check("pictures", commands, judge)

    def check_command(self, arrangements: list[str], *words: str | Path) -> Command:
        """One run of the reference judges the card as it is and with each of these flags."""
        also = [f"--also=--gpus {self.args.gpus} --threads 2 {flags}" for flags in arrangements]
        more = [flag for flag in self.args.check_flags.split() if flag != "--short" or flag not in words]
        return self.on_card("check", *words, *also, *more)

    def kernels(self) -> None:
        shapes = ["--shapes", self.args.old_shapes] if self.args.old_shapes else []
        paths = {arch: [] if arch == "own" else ["--gpu-arch", arch, *shapes] for arch in self.args.archs}
        commands = {
            f"{name}, path {path}": self.check_command([], "--formats", name, *flags)
            for path, flags in paths.items()
            for name in self.args.formats
        }
        self.check("kernels", commands, judge_errors)

    def formats(self) -> None:
        def command(arch: str) -> Command:
            path, shape = ([], "flash-next") if arch == "own" else (["--gpu-arch", arch], "small-hybrid")
            shared = " ".join([*path, "--expert-cache 4 --pcie-frac 0.5"])
            return self.check_command([shared], "--shapes", shape, "--short", *path)

        self.check("formats", {f"path {arch}": command(arch) for arch in self.args.archs}, judge_errors)

    def depth(self) -> None:
        in_ram = [f"--kv-resident 1024 --expert-cache 4 --pcie-frac {share}" for share in (0, 0.5, 1)]
        shape = ["--shapes", "flash-next", "--formats", "F16", "--short", "--depth", "40000"]
        commands = {kv: self.check_command(in_ram, *shape, "--kv", kv) for kv in ("f16", "int8", "q4_0")}
        self.check("depth", commands, judge_errors)

    def layers(self) -> None:
        some = "--expert-cache 256"
        caches = [some, f"{some} --pcie-frac 0", f"{some} --pcie-frac 1", f"{some} --pin-gib 1", "--expert-cache 0"]
        command = self.check_command(caches, self.stand_in(8).result(), "--decode", "48")
        self.check("layers", {"8 layers": command}, judge_errors)

    def bits(self) -> None:
        def judge(finished: Finished) -> Verdict:
            difference = json.loads(finished.stdout)["largest_difference"]
            return difference == 0, f"largest difference {difference}"

        model, ids, logits = self.stand_in(8).result(), self.args.work / "ids.json", self.args.work / "logits"
        ids.write_text(json.dumps(fresh(384)))
        cached = self.on_card("score", model, "--ids", ids, "--out", logits, "--prefill", 1)
        if problem := self.jobs.run(cached, self.deadline()).problem:
            raise RuntimeError(problem)
        missing: Command = ["--against", logits, "--json", "--pcie-frac", 1, "--expert-cache", 256]
        commands = {f"{rows} rows": self.on_card("score", model, *missing, "--prefill", rows) for rows in (1, 3)}
        self.check("bits", commands, judge)
        logits.unlink()

    def sanitizer(self) -> None:
        model, prompt = self.stand_in(4).result(), "a prompt long enough to be read by the tiled kernels " * 2
        flags = "--raw --temperature 0 --max-tokens 6 --context 1024 --expert-cache 256 --spec 3"
        run = self.on_card("run", model, prompt, *flags.split())
        tower = self.on_card("check", "--shapes", "tower", "--formats", "Q8_0")
        memcheck, racecheck = (["compute-sanitizer", "--error-exitcode", "1", "--tool", tool] for tool in SANITIZERS)
        # racecheck follows every byte through shared memory, so it gets the products and the tower at small shapes.
        no_products = ["--kernel-name-exclude", "kns=product", "--kernel-name-exclude", "kns=_tiles"]
        small = self.on_card("check", "--shapes", "small-hybrid", "--formats", "Q4_K,Q6_K,IQ2_S", "--short")
        deep = self.on_card("check", FIXTURES / "qwen4exp.gguf", "--short", "--depth", "600")
        commands: dict[str, Command] = {
            "reply, memcheck": [*memcheck, *run],
            "tower, memcheck": [*memcheck, *tower],
            "reply, racecheck": [*racecheck, *no_products, *run],
            "products, racecheck": [*racecheck, *small],
            "sparse attention, racecheck": [*racecheck, "--kernel-name", "kns=attention_s", *deep],
            "blocks in RAM, memcheck": [*memcheck, *deep, "--kv-resident", "256"],
            "pictures, racecheck": [*racecheck, *self.score_pictures("qwen4exp", "--prefill", "25")],
        }
        self.check("sanitizer", commands, judge_sanitizer)

    def race(self) -> None:
        # No stand-in may still be being written while an engine is timed.
        self.writer.submit(lambda: None).result()
        for name in self.args.rows:
            self.attempt("race", partial(self.race_row, name))

    def race_row(self, row_name: str) -> None:
        args, row = self.args, self.rows[row_name]
        model, peer = self.stand_in(row.layers).result(), args.peer if row.on_card else args.peer_avx2
        extra = f"--gpus {args.gpus} {args.esker_flags}" if row.on_card else args.esker_flags
        servers = {
            n: contest.esker_server(args.esker, model, args.threads, f"{f} {extra}") for n, f in row.esker.items()
        }
        if peer:
            servers |= {name: contest.peer_server(peer, model, args.threads, flags) for name, flags in row.peer.items()}
        # If time runs out, the runs that give a first ratio have been made.
        for name in sorted(servers, key=lambda name: name not in ("esker", "plain")):
            if not args.runs or name in args.runs:
                run = contest.race(self.jobs, name, servers[name], row, args.workload, self.deadline())
                print(f"{row_name} {name}: {run.problem or json.dumps(run.figures)}", flush=True)
                self.races.setdefault(row_name, []).append(run)
                self.save()

    def attempt(self, part: str, work: Callable[[], None]) -> None:
        try:
            work()
        except (OSError, RuntimeError, ValueError, KeyError) as error:
            self.checks.append(Check(part, "the part itself", False, str(error), 0))
            self.save()

    def play(self) -> bool:
        parts = self.args.parts
        # The first start measures the machine, which must not happen while checks load it.
        if set(parts) != {"race"}:
            self.jobs.run(self.on_card("plan", FIXTURES / "qwen3moe.gguf"), self.deadline())
        # Stand-ins are written while the first checks run.
        needed = [8] * ("layers" in parts or "bits" in parts) + [4] * ("sanitizer" in parts)
        for layers in needed + [self.rows[name].layers for name in self.args.rows if "race" in parts]:
            self.stand_in(layers)
        for part in parts:
            start = time.monotonic()
            self.attempt(part, getattr(self, part))
            print(f"{part}: {time.monotonic() - start:.0f} s", flush=True)
        runs = [run for runs in self.races.values() for run in runs]
        return all(check.passed for check in self.checks) and not any(run.problem for run in runs)

    def report(self) -> str:
        lines = [self.machine, ""]
        for part in PARTS:
            if checks := [check for check in self.checks if check.part == part]:
                passed = [check for check in checks if check.passed]
                worst = max((check.detail for check in passed), default="")
                lines.append(f"- {part}: {len(passed)} of {len(checks)} passed. {worst}")
                failed = [f"  - FAILED {check.name}: {check.detail}" for check in checks if not check.passed]
                lines += failed[:6] + ["  - and more: see round.json"] * (len(failed) > 6)
        for name, runs in self.races.items():
            lines += ["", *contest.table(self.rows[name].title, runs)]
        return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip() + "\n"

    def save(self) -> None:
        with self.saving:
            races = {n: {"runs": list(map(asdict, r)), "ratios": contest.ratios(r)} for n, r in self.races.items()}
            results = {"version": 1, "machine": self.machine, "checks": list(map(asdict, self.checks)), "races": races}
            for name, text in ("round.json", json.dumps(results, indent=1)), ("round.md", self.report()):
                draft = self.args.out / f"{name}.incomplete"
                draft.write_text(text)
                draft.replace(self.args.out / name)


def arguments() -> argparse.Namespace:
    def binary(text: str) -> Path:
        if not Path(text).is_file():
            raise argparse.ArgumentTypeError(f"{text}: no such file")
        return Path(text).resolve()

    rows = contest.rows_for("flash-next")
    runs = sorted({name for row in rows.values() for name in row.esker | row.peer})
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    option = parser.add_argument
    option("--esker", type=binary, required=True)
    option("--peer", type=binary, help="llama-server with CUDA, from peer.sh; without it Esker runs alone")
    option("--peer-avx2", type=binary, help="llama-server for the cpu row")
    option("--out", type=Path, required=True)
    option("--work", type=Path, default=Path("/dev/shm"), help="stand-ins are written here, and used again if found")
    option("--model", choices=["qwen36", "flash-next"], default="qwen36")
    option("--file", type=binary, help="the full-size stand-in to race on, if it was written with other options")
    option("--parts", nargs="+", choices=PARTS, default=PARTS)
    option("--rows", nargs="+", choices=rows, help="only these rows of the race")
    option("--runs", nargs="+", choices=runs, help="only these runs of each row")
    option("--families", nargs="+", help="only these tiny models, such as qwen35moe")
    option("--formats", nargs="+", default=FORMATS, help="the block formats that `kernels` checks")
    option("--archs", nargs="+", default=["own", "60", "75", "86"], help="the cards' paths for `kernels` and `formats`")
    option("--old-shapes", help="only these shapes on the older cards' paths, as for `esker check --shapes`")
    option("--check-flags", default="", help="more flags for `esker check`, as --check-flags=--short")
    option("--gpus", default="0", help="as for esker")
    option("--threads", type=int, default=8, help="for both engines in the race")
    option("--jobs", type=int, default=8, help="checks at one time")
    option("--esker-flags", default="", help="more flags for Esker in the race, as --esker-flags='--prefill 4096'")
    option("--workload", default="", help="flags for race.py, as --workload='--runs 1'")
    option("--part-seconds", type=float, default=600, help="limit for each part, and for each run of the race")
    option("--total-seconds", type=float, default=3600, help="what is left undone by then is reported as failed")
    args = parser.parse_args()
    own_rows = contest.rows_for(args.model)
    args.rows = args.rows or list(own_rows)
    if missing := set(args.rows) - set(own_rows):
        parser.error(f"{args.model} has no row {missing.pop()}")
    return args


def main() -> int:
    args = arguments()
    for folder in args.out, args.work:
        folder.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    this_round = Round(args)
    try:
        return 0 if this_round.play() else 1
    except KeyboardInterrupt:
        return 130
    finally:
        this_round.jobs.stop()
        print(f"\n{this_round.report()}", end="")


if __name__ == "__main__":
    sys.exit(main())
