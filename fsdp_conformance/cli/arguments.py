"""The kinds of argument that several commands take, and their way of printing other people's text."""

import argparse
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeVar

from fsdp_conformance.spec.errors import SetupError, nearest
from fsdp_conformance.trial.settings import DEFAULT_ADAPTER

T = TypeVar("T")
MERGED_REPORTS = "a report.json or its folder; several are merged as the parts of one job"


def positive_number(text: str) -> float:
    if not (number := float(text)) > 0:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return number


def word(text: str) -> str:
    # An unset shell variable must not switch a demand off.
    if not text.strip():
        raise argparse.ArgumentTypeError("must not be empty")
    return text.strip().lower()


def whole_number(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fsdp-impl", default=DEFAULT_ADAPTER, metavar="NAME", help="as for `run`")
    parser.add_argument("--fsdp-device", type=word, default="auto", metavar="TYPE", help="as for `run`")
    parser.add_argument("--fsdp-backend", type=word, metavar="NAME", help="as for `run`")


def print_lines(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        print(line.encode(encoding, "backslashreplace").decode(encoding))


def matching(items: Collection[T], keys: Callable[[T], set[str]], names: Sequence[str], kind: str) -> list[T]:
    """The items that have one of `names` among their keys, or all if there are no names."""
    known = set[str]().union(*map(keys, items))
    wanted = {name.strip().lower() for name in names} or known
    for unknown in sorted(wanted - known):
        raise SetupError(f"There is no {kind} {unknown!r}. {nearest(unknown, known)}")
    return [item for item in items if keys(item) & wanted]
