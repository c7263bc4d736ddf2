"""What the long commands show while they work."""

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.text import Text

GOOD = ("caught", "accepted", "equivalent", "unspecified", "can-fail")


def progress_bar() -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(highlight=False, soft_wrap=True)
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def show_outcome(progress: Progress, outcome: str, text: str) -> None:
    progress.console.print(Text.assemble((f"{outcome:<11} ", "green" if outcome in GOOD else "red"), text))
