"""One strip of SVG over a time axis. Widths are percentages, so it fits any screen with its text at full size."""

from collections.abc import Iterable, Sequence

from markupsafe import Markup

from milepost.report.axes import DAY, Axis
from milepost.report.markup import Content, tag

# No screen tells more positions apart, so this bounds a chart's size for any number of checkpoints.
COLUMNS = 400


class Plot:
    def __init__(self, time: Axis, height: int, amounts: Axis | None = None) -> None:
        self._time, self.height, self._amounts = time, height, amounts or Axis(0, 1, {})

    def x(self, time: float) -> str:
        return f"{self._time.share(time):.2%}"

    def y(self, amount: float) -> float:
        return round(self.height * (1 - self._amounts.share(amount)), 1)

    def column(self, time: float) -> int:
        return int(self._time.share(time) * COLUMNS)

    def upright(self, time: float, css: str, tip: str | None = None, inset: int = 0) -> Markup:
        x = self.x(time)
        return tag("line", tip and tag("title", tip), css=css, x1=x, x2=x, y1=inset, y2=self.height - inset)

    def outline(self, shape: str, points: Iterable[tuple[float, float]], css: str) -> Markup:
        """A polyline or a polygon. Their points cannot be percentages, so it is drawn in a box that stretches."""
        text = " ".join(f"{self._time.share(time) * COLUMNS:.1f},{self.y(amount)}" for time, amount in points)
        box = f"0 0 {COLUMNS} {self.height}"
        return tag("svg", tag(shape, css=css, points=text), viewBox=box, preserveAspectRatio="none")

    def draw(self, description: str, *marks: Content) -> Markup:
        grid = [self.upright(tick, "grid") for tick in self._time.ticks]
        for tick, label in self._amounts.ticks.items():
            grid.append(tag("line", css="grid", x1=0, x2="100%", y1=self.y(tick), y2=self.y(tick)))
            grid.append(tag("text", label, css="amount", x=-8, y=self.y(tick) + 4))
        return tag("svg", grid, marks, css="plot", height=self.height, role="img", aria_label=description)


def time_labels(time: Axis) -> Markup:
    """A narrow screen has room for every other one, and those must include the dates."""
    first_date = next((number for number, tick in enumerate(time.ticks) if tick % DAY == 0), 0)
    labels = []
    for number, (tick, label) in enumerate(time.ticks.items()):
        is_spare = len(time.ticks) > 3 and number % 2 != first_date % 2
        labels.append(tag("text", label, css="spare" * is_spare, x=f"{time.share(tick):.2%}", y=16))
    return tag("svg", labels, css="plot", height=22, aria_hidden="true")


def legend(entries: Sequence[tuple[str, str]]) -> Markup:
    """Each entry is a class and what it means."""
    return tag("ul", (tag("li", tag("i", css=css), text) for css, text in entries), css="legend")
