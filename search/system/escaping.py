"""Makes untrusted text safe for a terminal."""


def escape_controls(text: str) -> str:
    """Return `text` with every character that a terminal would act on escaped, except newlines."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)
