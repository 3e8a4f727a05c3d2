"""The race of a round: each engine's settings in each row, one timed run, and the table of ratios."""

import contextlib
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

import vram
from client import free_port
from jobs import Command, Jobs, spell

Figures = dict[str, float]


@dataclass
class Row:
    title: str
    esker: dict[str, str]  # flags, by the name of the run
    peer: dict[str, str]  # flags, by the name of the variant
    workload: str = "--runs 2 --new 256"
    layers: int | None = None
    on_card: bool = True


def rows_for(model: str) -> dict[str, Row]:
    """The peer has no cap on VRAM, so its variants are sized to come near each cap: see their peaks in the table."""

    def batch(tokens: int) -> str:
        return f"-b {tokens} -ub {tokens}"

    card, drafts = "-ngl 99 -fa on -bs", "--spec-type draft-mtp"
    capped, cores = f"{card} -lm none", "-ngl 0 -b 2048"
    cache_batch, cache_mib, host_layers, wide_host_layers = {
        "qwen36": (4096, 7000, 26, 28),
        "flash-next": (2048, 4950, 44, 45),
    }[model]
    rows = {
        "vram": Row(
            "All in VRAM",
            {"esker": "--spec 0", "esker-drafts": ""},
            {
                "plain": f"{card} {batch(2048)}",
                "wide": f"{card} {batch(8192)}",
                "drafts": f"{card} {batch(2048)} {drafts}",
            },
        ),
        "24gb": Row(
            "24 GB of VRAM",
            {"esker": "--vram-mib 24000 --spec 0", "esker-drafts": "--vram-mib 24000"},
            {
                "plain": f"{capped} {batch(4096)} -cmoe --moe-cache-mib 16600",
                "drafts": f"{capped} {batch(4096)} -cmoe --moe-cache-mib 15000 {drafts}",
                "wide": f"{capped} {batch(8192)} -ncmoe 34",
            },
        ),
        "12gb": Row(
            "12 GB of VRAM",
            {
                "esker": "--vram-mib 12000 --spec 0",
                "esker-drafts": "--vram-mib 12000",
                "esker-pin1": "--vram-mib 12000 --spec 0 --pin-gib 1",
            },
            {
                "plain": f"{capped} {batch(cache_batch)} -cmoe --moe-cache-mib {cache_mib}",
                "drafts": f"{capped} {batch(cache_batch)} -cmoe --moe-cache-mib {cache_mib - 1200} {drafts}",
                "ncmoe": f"{capped} {batch(4096)} -ncmoe {host_layers}",
                "wide": f"{capped} {batch(8192)} -ncmoe {wide_host_layers}",
            },
        ),
        "cpu": Row(
            "CPU alone, AVX2, 8 layers",
            {"esker": "--gpus none --isa avx2 --spec 0"},
            {
                "plain": f"{cores} -fa on -ub 512",
                "wide": f"{cores} -fa on -ub 2048",
                "no-fa": f"{cores} -fa off -ub 512",
            },
            workload="--runs 2 --new 128 --depth 128 --long 256",
            layers=8,
            on_card=False,
        ),
    }
    # All of qwen36 fits in 24 GB.
    return {name: row for name, row in rows.items() if (name, model) != ("24gb", "qwen36")}


def esker_server(binary: Path, model: Path, threads: int, flags: str) -> Command:
    return [binary, "serve", model, "--context", 32768, "--threads", threads, *flags.split()]


def peer_server(binary: Path, model: Path, threads: int, flags: str) -> Command:
    return [binary, "-m", model, "-c", 32768, "-np", 1, "-t", threads, "-tb", threads, "-fit", "off", *flags.split()]


@dataclass
class Run:
    name: str
    command: str
    figures: Figures = field(default_factory=dict)
    problem: str = ""


def race(jobs: Jobs, name: str, server: Command, row: Row, workload: str, deadline: float) -> Run:
    port = free_port()
    client: Command = [sys.executable, "-u", Path(__file__).with_name("race.py"), "--port", port]
    # With whole layers on the cores the peer reads best, and would spend minutes on decoding.
    reads_only = ["--reads-only"] * ("-ncmoe" in server)
    options = [*row.workload.split(), *workload.split(), *reads_only, "--start", spell([*server, "--port", port])]
    with vram.watching() if row.on_card else contextlib.nullcontext(list[int]()) as taken_mib:
        finished = jobs.run([*client, *options], deadline)
    figures = json.loads(finished.stdout) if finished.stdout.endswith("}\n") else {}
    if figures and taken_mib:
        figures["peak_vram_mib"] = max(taken_mib)
    if figures and not finished.problem:
        figures["peak_rss_mib"] = finished.peak_rss_mib
    return Run(name, spell(server), figures, finished.problem)


def ratios(runs: list[Run]) -> dict[str, Figures]:
    """Esker against the peer's best in each column. Above 1 Esker is the faster, for times as for speeds."""
    peers = [run for run in runs if run.figures and not run.name.startswith("esker")]
    rivals = {"best": [run for run in peers if run.name != "drafts"]}
    if rivals["best"] != peers:
        rivals["best with drafts"] = peers

    def ratio(ours: Run, others: list[Run], column: str) -> float:
        theirs = [run.figures[column] for run in others if column in run.figures]
        return ours.figures[column] / max(theirs) if column.endswith("_tps") else min(theirs) / ours.figures[column]

    return {
        f"{ours.name} / {label}": {
            c: round(ratio(ours, others, c), 3)
            for c in ours.figures
            if c.endswith(("_tps", "_ms")) and any(c in run.figures for run in others)
        }
        for ours in runs
        for label, others in rivals.items()
        if ours.name.startswith("esker") and ours.figures and others
    }


def table(title: str, runs: list[Run]) -> list[str]:
    columns = list(dict.fromkeys(column for run in runs for column in run.figures if "spread" not in column))

    def line(name: str, figures: Figures, form: str) -> str:
        def cell(column: str) -> str:
            spread = figures.get(f"{column}_spread")
            return form.format(figures[column]) + ("" if spread is None else f" ({spread:.0f}%)")

        return "| " + " | ".join([name, *(cell(column) if column in figures else "" for column in columns)]) + " |"

    names = {run.name: run.name if run.name.startswith("esker") else f"llama.cpp {run.name}" for run in runs}
    return [
        "| " + " | ".join([title, *(column.replace("_", " ") for column in columns)]) + " |",
        "|---" * (1 + len(columns)) + "|",
        *(line(names[run.name], run.figures, "{:,g}") for run in runs if run.figures),
        *(line(f"**{name}**", figures, "**{:.2f}**") for name, figures in ratios(runs).items()),
        "",
        *(f"- FAILED {names[run.name]}: {run.problem}" for run in runs if run.problem),
    ]
