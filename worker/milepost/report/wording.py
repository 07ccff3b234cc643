"""Phrases that several parts of the page share."""

from milepost.format.manifest import Fork
from milepost.report.facts import Sizes
from milepost.units import format_duration, format_time


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def moment(timestamp: float) -> str:
    return format_time(timestamp).replace("T", " ").removesuffix("Z")


def age(timestamp: float, now: float) -> str:
    """The trainer's clock may be ahead of this one."""
    return f"{format_duration(max(now - timestamp, 0))} ago" if timestamp <= now + 60 else f"at {moment(timestamp)}"


def ratio(sizes: Sizes) -> str:
    return f"{sizes.original / sizes.stored:.2f}x" if sizes.stored else "-"


def going_back(fork: Fork) -> str:
    if fork.rollback:
        return f"rollback to step {fork.step - 1:,} ({fork.rollback})"
    return f"the trainer went back, and saved step {fork.step:,}"
