"""An exception by which an implementation says, on purpose, that it will not do something."""

import fnmatch
from dataclasses import dataclass


def holds_pattern(text: str, pattern: str) -> bool:
    """Whether `pattern` occurs in `text`. `*` stands for anything; spacing and letter case do not count."""
    parts = (part.replace("[", "[[]").replace("?", "[?]") for part in _folded(pattern).split("*"))
    return fnmatch.fnmatchcase(_folded(text), f"*{'*'.join(parts)}*")


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())


@dataclass(frozen=True)
class Refusal:
    """An exception that the implementation raises on purpose. List it in `Adapter.refusals`."""

    #: A class, or its name. Subclasses count.
    type: "type[BaseException] | str"
    #: A part of the exception's text, in which `*` stands for anything.
    message: str

    def matches(self, error: BaseException) -> bool:
        is_of_type = any(self.type in (cls, cls.__name__) for cls in type(error).__mro__)
        return is_of_type and holds_pattern(str(error), self.message)
