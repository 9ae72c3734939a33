"""Makes text, counts and images fit to embed in a message or a page."""

from base64 import b64encode


def printable(text: str) -> str:
    """The text on one line, with control characters escaped so that a terminal cannot obey them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quote(text: str, width: int = 40) -> str:
    """The start of the text, printable and in quotes."""
    return f"'{printable(text[:width])}{'…' if len(text) > width else ''}'"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def svg_url(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{b64encode(svg).decode()}"
