"""The mutants in `faults/*.toml` and the correct variants in `variants.toml`, by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import tomlkit

from fsdp_conformance.mutants.patch import Patch
from fsdp_conformance.spec.errors import SetupError

_FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Mutant:
    """A mutant, or, without a `clause`, a correct variant."""

    name: str
    about: str
    patch: Patch
    #: The clause that the fault breaks. Only a case of this clause counts as catching it.
    clause: str = ""
    #: The kind of publicly reported bug that it stands for.
    kind: str = ""
    #: For a mutant, words in the id or program of the cases to try first; for a variant, its quick suite.
    hint: str = ""
    quick: bool = False
    #: More clauses or suites whose assertions it makes fail.
    also: Sequence[str] = ()

    @property
    def adapter(self) -> str:
        return f"{__package__}:{self.name}"


@cache
def entries() -> dict[str, Mutant]:
    found: dict[str, Mutant] = {}
    for file in [*sorted(_FOLDER.glob("faults/*.toml")), _FOLDER / "variants.toml"]:
        for name, fields in tomlkit.parse(file.read_text(encoding="utf-8")).unwrap().items():
            if name in found:
                raise SetupError(f"{file} defines {name!r}, which exists already. Rename one of the two.")
            parts = [found[other].patch.text for other in fields.pop("combines", ())] or [fields["patch"]]
            found[name] = Mutant(name, **fields | {"patch": Patch("".join(parts))})
    return found
