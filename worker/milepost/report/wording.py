"""Phrases that several parts of the page share."""

from milepost.format.checkpoint import Fork
from milepost.units import format_duration, format_time


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_step(step: int) -> str:
    """Shortens a step to millions if it has more than the seven digits that fit in a chart's margin."""
    return f"{step:,}" if step < 10**7 else min(f"{step:,}", f"{step / 10**6:,.12g}M", key=len)


def format_moment(timestamp: float) -> str:
    return format_time(timestamp).replace("T", " ").removesuffix("Z")


def age(timestamp: float, now: float) -> str:
    """Says how long ago a time was. One in the future, from a trainer whose clock is ahead, is shown as it is."""
    if timestamp > now + 60:
        return f"at {format_moment(timestamp)}"
    return f"{format_duration(max(now - timestamp, 0))} ago"


def describe_fork(fork: Fork) -> str:
    if fork.rollback:
        return f"rollback to step {fork.step - 1:,} ({fork.rollback})"
    return f"the trainer went back, and saved step {fork.step:,}"
