"""The chart of bytes over time."""

from markupsafe import Markup

from milepost.report.axes import Axis, amount_axis
from milepost.report.facts import RunFacts, Sizes, total
from milepost.report.markup import tag
from milepost.report.plot import Plot, legend, time_labels
from milepost.units import format_bytes


def growth(run: RunFacts, time: Axis) -> Markup:
    plot = Plot(time, 170, amount_axis(0, max(run.sizes), format_bytes))
    running, totals = Sizes(0, 0), {}
    for save in sorted(run.saves, key=lambda save: save.checkpoint.saved_at):
        running = total([running, *(holding.sizes for holding in save.archives.values())])
        totals[plot.column(save.checkpoint.saved_at)] = save.checkpoint.saved_at, running
    areas, entries = [], []
    for series in Sizes._fields:
        points, level = [], 0
        for at, sizes in totals.values():
            points += [(at, level), (at, level := getattr(sizes, series))]
        points.append((time.high, level))
        areas += [plot.outline("polygon", [*points, (time.high, 0)], series), plot.outline("polyline", points, series)]
        entries.append((series, f"{series}, {format_bytes(level)}"))
    chart = plot.draw("Original and stored bytes, added up by the time of their save", areas)
    return tag("figure", legend(entries), chart, time_labels(time))
