"""The table and the chart."""

import statistics
from pathlib import Path

from benchmarks.bench import Row

_CHARTED = {
    "Plain copy": "Plain copy, 16 threads",
    "GPU": "Milepost, GPU",
    "CPU": "Milepost, CPU",
    "zstd -3": "zstd -3, all cores",
    "ZipNN": "ZipNN, all cores",
    "NVIDIA's recipe with float ANS": "NVIDIA's recipe, ANS",
    "NVIDIA's recipe with Zstd": "NVIDIA's recipe, Zstd",
}


def table(rows: dict[str, Row]) -> str:
    def median(values: list[float]) -> str:
        return f"{statistics.median(values):.1f}" if values else ""

    def gibibytes(count: int) -> str:
        return f"{count / 2**30:.2f}" if count > 2**24 else ""

    lines = [
        "| | GB | GB/s | Ratio | CPU-s/GB | Process, s | First byte, s | Host GiB | GPU GiB |",
        "|---|" + "--:|" * 8,
    ]
    for label, row in rows.items():
        slowest, fastest = (row.bytes / 1e9 / seconds for seconds in (max(row.seconds), min(row.seconds)))
        cells = [
            label,
            f"{row.bytes / 1e9:.1f}",
            f"{row.rate:.2f}" + f" ({slowest:.1f} to {fastest:.1f})" * (len(row.seconds) > 1),
            f"{row.ratio:.4f}" if row.ratio and row.ratio != 1 else "",
            f"{row.cpu_per_gb:.2f}" if row.cpu_seconds else "",
            median(row.wall_seconds),
            median(row.first_byte_seconds),
            gibibytes(row.host_bytes),
            gibibytes(row.gpu_bytes),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def draw_chart(rows: dict[str, Row], title: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    def row(label: str, verb: str) -> Row | None:
        return rows.get(label) or rows.get(f"{label}: {verb}")

    labels = [label for label in _CHARTED if row(label, "archive")][::-1]
    colours = ["#0b6bcb" if label in ("GPU", "CPU") else "#a5adb8" for label in labels]
    panels = {
        "Archive, GB/s": [found.rate if (found := row(label, "archive")) else 0 for label in labels],
        "Restore, GB/s": [found.rate if (found := row(label, "restore")) else 0 for label in labels],
        "Bytes saved, %": [
            100 - 100 / (found.ratio or 1) if (found := row(label, "archive")) else 0 for label in labels
        ],
    }
    figure = Figure(figsize=(9, 3), layout="constrained")
    figure.suptitle(title, fontsize=10)
    for axes, (heading, values) in zip(figure.subplots(1, 3, sharey=True), panels.items(), strict=True):
        bars = axes.barh([_CHARTED[label] for label in labels], values, color=colours)
        axes.bar_label(bars, [f"{value:.1f}" if value else "" for value in values], padding=3)
        axes.set(title=heading, xticks=[], xlim=(0, 1.2 * max(values, default=0) or 1))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "milepost"}):
        figure.savefig(path, metadata={"Date": None})
