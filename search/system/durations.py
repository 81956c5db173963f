"""Formats durations for messages."""

import math


def format_clock(seconds: float) -> str:
    """Return a duration as minutes and seconds, such as 2:05."""
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    return f"{minutes}:{seconds:02}"


def format_duration(seconds: float) -> str:
    """Return a duration as `budget.time` takes it, such as 1h5m or 2m30s."""
    minutes, seconds = divmod(math.ceil(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    counts = {"h": hours, "m": minutes, "s": seconds}
    return "".join(f"{count}{unit}" for unit, count in counts.items() if count) or "0s"
