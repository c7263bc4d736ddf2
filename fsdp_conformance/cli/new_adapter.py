"""`fsdp-conformance new-adapter`: writes an adapter file that already runs."""

import argparse
import re
import shlex
from importlib import resources
from importlib.util import find_spec
from pathlib import Path

from fsdp_conformance.spec.errors import SetupError

_NAME = re.compile(r"[^\W\d_][\w-]*")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="writes NAME.py; it may start with a folder")


def run(arguments: argparse.Namespace) -> int:
    path = _path_for(arguments.name)
    template = (resources.files("fsdp_conformance.adapters") / "template.py").read_text("utf-8")
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(template.replace("Template", _class_prefix(path.stem)))
    except FileExistsError:
        raise SetupError(f"{path} exists already. Choose another name, or remove it.") from None
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}. Choose another folder.") from None
    print(f"Wrote {path}. Run it as it is, then edit the lines marked CHANGE:")
    print(f"  fsdp-conformance run --fsdp-impl {shlex.quote(str(path))} --fsdp-profile core")
    return 0


def _path_for(given: str) -> Path:
    path = Path(re.sub(r"\.py$", "", given.strip(), flags=re.IGNORECASE)).expanduser()
    if not _NAME.fullmatch(path.name):
        raise SetupError(
            f"{given!r} is not a valid adapter name. Start with a letter; use letters, digits, _ and -."
        )
    target = path.with_name(f"{path.name}.py")
    if not target.exists() and find_spec(path.name) is not None:
        raise SetupError(f"{target} would hide the module {path.name}. Name it {path.name}_adapter.")
    return target


def _class_prefix(name: str) -> str:
    words = re.split(r"[_-]+", re.sub(r"[_-]?adapter$", "", name, flags=re.IGNORECASE) or "my")
    return "".join(word[:1].upper() + word[1:] for word in words)
