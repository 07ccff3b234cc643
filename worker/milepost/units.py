"""Sizes, durations and times, as people write and read them."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

DURATION_PATTERN = r"^([0-9]{1,9}[wdhms]){1,5}$"
RATE_PATTERN = r"^([1-9][0-9]*([.][0-9]+)?|0[.][0-9]*[1-9][0-9]*) ?[kKMGT]i?B/s$"
_SECONDS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}
_JOINERS = "\u200b\u200c\u200d\u2060\ufeff"


@dataclass(frozen=True)
class ByteCounts:
    """The size of some data before and after compression."""

    original: int = 0
    stored: int = 0

    def __add__(self, other: "ByteCounts") -> "ByteCounts":
        return ByteCounts(self.original + other.original, self.stored + other.stored)

    @property
    def saved(self) -> int:
        return self.original - self.stored

    @property
    def ratio(self) -> str:
        return f"{self.original / self.stored:.2f}x" if self.stored else "-"


def seconds(duration: str) -> int:
    """The length of a duration that matches DURATION_PATTERN, such as `90s` or `1h30m`."""
    return sum(int(count) * _SECONDS[unit] for count, unit in re.findall(r"(\d+)([wdhms])", duration))


def bytes_per_second(rate: str | None) -> float | None:
    """The value of a rate that matches RATE_PATTERN, such as `500MB/s`."""
    match = re.fullmatch(r"([\d.]+) ?(\w)(i?)B/s", rate or "")
    return match and float(match[1]) * (1024.0 if match[3] else 1000.0) ** ("KMGT".index(match[2].upper()) + 1)


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if abs(count) < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} PB"


def format_duration(length: float) -> str:
    """A length in seconds as a policy writes it, cut to its largest unit and the next: 5410 is `1h30m`."""
    days, rest = divmod(round(length), 86400)
    parts = [(days, "d"), (rest // 3600, "h"), (rest // 60 % 60, "m"), (rest % 60, "s")]
    first = next((position for position, (count, _) in enumerate(parts) if count), 0)
    return "".join(f"{count}{unit}" for count, unit in parts[first : first + 2] if count) or "0s"


def format_money(amount: float, beside: float = 0) -> str:
    """Dollars, with cents only if both the amount and `beside`, the largest amount shown with it, are under $100."""
    digits = 0 if max(abs(amount), beside) >= 100 else 2
    return f"{'-' * (round(amount, digits) < 0)}${abs(amount):,.{digits}f}"


def format_price(price: float) -> str:
    """Dollars, not rounded to cents, since storage is priced in fractions of a cent."""
    return f"${price:,.2f}" if round(price, 2) == price else f"${price:g}"


def format_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def parse_time(text: str) -> float:
    """The timestamp of an ISO 8601 time. A time without a zone is taken as UTC."""
    moment = datetime.fromisoformat(text)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells]


def is_printable(text: str) -> bool:
    """Like `str.isprintable`, but accepts any kind of space, and the invisible marks that join letters or emoji."""
    return text.isprintable() or all(c.isprintable() or c in _JOINERS or unicodedata.category(c) == "Zs" for c in text)


def printable(text: str) -> str:
    """Escapes control characters and line breaks. Names come from checkpoints, and must not drive a terminal."""
    return "".join(c if is_printable(c) else c.encode("unicode_escape").decode() for c in text)
