"""Ships `suites/` inside the package, so that the wheel claims no top-level name `suites`."""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BundleSuites(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # An editable install reads the checkout's folder; a copy would go stale.
        if version != "editable":
            build_data["force_include"]["suites"] = "fsdp_conformance/suites"
