"""Where the package and its suites are, in a checkout or installed."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
SUITES = PACKAGE / "suites" if (PACKAGE / "suites").is_dir() else PACKAGE.parent / "suites"
ENGINE = PACKAGE.parent / "reference_impl"
