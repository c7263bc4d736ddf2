"""Making other people's text, such as an exception's message, fit to be shown."""

import re
import textwrap
from collections.abc import Sequence

WIDTH = 110
#: It keeps a rank that prints without end from making the report too large to open.
MAX_TEXT = 20_000
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
# Control characters, lone surrogates, the non-characters that XML forbids, and direction overrides.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """`text` without colour codes, and with what a terminal or a parser would trip over spelt as escapes."""
    plain = _COLOUR_CODE.sub("", text).replace("\r\n", "\n")
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], plain)


def clip(text: str, limit: int) -> str:
    """At most `limit` characters. The middle goes, because a traceback matters at both ends."""
    if len(text) <= limit:
        return text
    kept = (limit - 60) // 2
    return f"{text[:kept]}\n[... {len(text) - 2 * kept:,} characters left out ...]\n{text[-kept:]}"


def one_line(text: str, limit: int = 200) -> str:
    """The start of `text` as one printable line of at most `limit` characters."""
    line = " ".join(printable(text[: limit * 20]).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def wrap(text: str, indent: str = "", hanging: str = "    ") -> list[str]:
    """Lines for a terminal, in which no id or path is broken. `hanging` indents all but the first."""
    return textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=indent,
        subsequent_indent=indent + hanging,
        break_on_hyphens=False,
        break_long_words=False,
    )


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"


def abridge(items: list[str], limit: int) -> list[str]:
    """The first `limit` of `items`, then how many are left."""
    return items if len(items) <= limit else [*items[:limit], f"and {len(items) - limit} more"]


def split_code(text: str) -> list[tuple[str, bool]]:
    """The pieces of `text`, each with whether it stood between backticks."""
    pieces = re.split(r"(?<!`)`([^`|]+)`(?!`)", text)
    return [(piece, index % 2 == 1) for index, piece in enumerate(pieces)]
