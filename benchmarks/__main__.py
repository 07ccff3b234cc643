"""Trains models, and measures Milepost and its peers on their states. Prints the tables, and draws a chart."""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from benchmarks import report
from benchmarks.bench import Bench, clear
from benchmarks.measure import gpu_name
from benchmarks.ratios import Ratios, RatiosSuite, Shape
from benchmarks.suites import ON_GPU, SUITES, later_state
from benchmarks.tensors import size_of
from milepost.codec import usable_cpus


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    runnable = [name for name, suite in SUITES.items() if gpu_name() or suite not in ON_GPU]
    parser.add_argument(
        "--suites",
        nargs="+",
        choices=[*SUITES, "ratios"],
        default=[*(name for name in runnable if name != "s3"), "ratios"],
        help="default: all that the machine can run, except s3",
    )
    parser.add_argument("--dir", type=Path, default="/dev/shm", help="needs room for five times the state")
    parser.add_argument("--out", type=Path, default="build/benchmarks", help="for the table, the chart and the figures")
    parser.add_argument("--state", type=Path, help="a directory that keeps the trained state from run to run")
    parser.add_argument("--layers", type=int, default=24 if gpu_name() else 8)
    parser.add_argument("--width", type=int, default=2048 if gpu_name() else 512)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--repetitions", type=int, default=3, help="of the rows that are compared most closely")
    parser.add_argument("--small-states", type=Path, help="as --state, for those of the suite `ratios`")
    parser.add_argument(
        "--small-shape",
        type=int,
        nargs=3,
        default=[8, 1024, 200] if gpu_name() else [4, 256, 100],
        metavar=("LAYERS", "WIDTH", "STEPS"),
        help="of the states of the suite `ratios`",
    )
    return parser.parse_args()


def title_of(bench: Bench, state: Path) -> str:
    size = f"{size_of(state) / 1e9:.1f} GB of training state; " if state.exists() else ""
    return f"{size}{gpu_name() or 'no GPU'}, {bench.threads} cores"


def write_results(out: Path, title: str, bench: Bench, states: dict[str, Ratios]) -> None:
    rows, ratios = ({name: asdict(value) for name, value in values.items()} for values in (bench.rows, states))
    figures = {"title": title, "rows": rows, "ratios": ratios, "failures": bench.failures}
    (out / "figures.json").write_text(json.dumps(figures))
    tables = [report.table(bench.rows), report.turns_table(bench.rows), *bench.tables]
    tables += [report.components_table(states), report.ratios_table(states)]
    paragraphs = [title, *filter(None, tables), *(f"Failed: {failure}" for failure in bench.failures)]
    (out / "table.md").write_text("\n\n".join(paragraphs) + "\n")


def main() -> None:
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A run that is cut short keeps its rows.
    directory = Path(tempfile.mkdtemp(prefix="milepost-benchmark-", dir=options.dir))
    bench = Bench(directory, usable_cpus(), options.repetitions)
    state = (options.state or directory / "run").absolute() / "step-1"
    ratios = RatiosSuite(bench, (options.small_states or directory / "small").absolute(), Shape(*options.small_shape))

    def save() -> None:
        write_results(options.out, title_of(bench, state), bench, ratios.states)

    def run(suite: str) -> None:
        if suite == "ratios":
            ratios.run(on_figure=save)
            clear(directory / "small")
            return
        if not state.exists():
            shape = map(str, (options.layers, options.width, options.steps))
            later = [f"--later={later_state(state)}"] * ("deltas" in options.suites)
            subprocess.run([sys.executable, "-m", "benchmarks.state", state, *shape, *later], check=True)
        SUITES[suite](bench, state)

    try:
        for suite in options.suites:
            start = time.monotonic()
            with bench.despite_failure(f"the suite {suite}"):
                run(suite)
            print(f"{suite} took {time.monotonic() - start:.0f} s", flush=True)
            bench.clean_up()
            save()
    finally:
        title = title_of(bench, state)
        save()
        print(f"\n{(options.out / 'table.md').read_text()}", end="", flush=True)
        clear(directory)
    report.draw_chart(bench.rows, title, options.out / "chart.svg")
    sys.exit(bool(bench.failures))


main()
