"""Prints text and tables to standard output, with control characters escaped."""

import textwrap
from typing import Any

from rich.console import Console, RenderableType

from search.system.escaping import escape_controls

_NON_TERMINAL_WIDTH = 120


def create_console() -> Console:
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = _NON_TERMINAL_WIDTH
    return console


def print_renderable(renderable: RenderableType) -> None:
    create_console().print(renderable)


def print_lines(*lines: str) -> None:
    print(escape_controls("\n".join(lines)))


def print_paragraphs(paragraphs: list[str], bullet: str = "") -> None:
    """Print each paragraph, wrapped at word boundaries on a terminal. In a log, each stays one line."""
    console = create_console()
    for paragraph in paragraphs:
        text = bullet + escape_controls(paragraph)
        if console.is_terminal:
            text = textwrap.fill(
                text, console.width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
            )
        print(text)


def describe_timing_setup(timing: dict[str, Any]) -> str:
    return f"{timing['machine']['cpu']}, with threads {timing['threads']} and batch {timing['batch']}"
