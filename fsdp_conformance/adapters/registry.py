"""The adapters that can be named without a path. Imports none of them."""

from dataclasses import dataclass
from importlib import metadata

ENTRY_POINT_GROUP = "fsdp_conformance.adapters"


@dataclass(frozen=True)
class Bundled:
    target: str
    #: The distribution that it needs beyond torch, and the command that installs it.
    library: str | None = None
    install: str = ""


BUNDLED = {
    "reference": Bundled("fsdp_conformance.adapters.reference:ReferenceAdapter"),
    "torch-fsdp2": Bundled("fsdp_conformance.adapters.fsdp2:FSDP2Adapter"),
    "torch-fsdp1": Bundled("fsdp_conformance.adapters.fsdp1:FSDP1Adapter"),
    "torch-fsdp1-flat": Bundled("fsdp_conformance.adapters.fsdp1:FlatFSDP1Adapter"),
}


def known_adapters() -> dict[str, str]:
    """Name -> import target, of bundled and installed adapters."""
    installed = {point.name: point.value for point in metadata.entry_points(group=ENTRY_POINT_GROUP)}
    return installed | {name: bundled.target for name, bundled in BUNDLED.items()}
