"""Gives each run of a script the best isolation that this machine allows."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Generic, TypeVar

from fsdp_conformance.sandbox import scratch
from fsdp_conformance.sandbox.confinement import call_confined
from fsdp_conformance.sandbox.downloads import cache_folders
from fsdp_conformance.sandbox.interpreter import Restraints
from fsdp_conformance.sandbox.kernel import Unavailable
from fsdp_conformance.sandbox.mirror import MirrorView
from fsdp_conformance.sandbox.network import Network
from fsdp_conformance.sandbox.overlay import OverlayView
from fsdp_conformance.sandbox.view import View
from fsdp_conformance.spec.errors import SetupError

T = TypeVar("T")


@dataclass(frozen=True)
class Permissions:
    """Args:
    in_place: The first run changes the real files.
    network: Every run may reach any address.
    uploads: The first run may also start experiment trackers and upload.
    """

    in_place: bool = False
    network: bool = False
    uploads: bool = False


@dataclass(frozen=True)
class Outcome(Generic[T]):
    result: T
    view: View
    #: What the run was kept from doing, each as the end of "It tried to ...".
    refusals: list[str]


class Sandbox:
    """Args:
    folder: An empty scratch folder.
    words: The script's command line, for the paths in it.
    """

    def __init__(self, folder: Path, permissions: Permissions, words: Iterable[str]) -> None:
        self.permissions, self._folder, self._numbers = permissions, folder, count()
        #: Every run reads and writes this folder for real.
        self.shared = folder / "shared"
        self.shared.mkdir()
        self._caches = cache_folders(os.environ, Path.cwd())
        paths = (word.rpartition("=")[2] for word in words)
        self._places = [*(path for path in paths if os.sep in path), *map(str, self._caches)]
        self._why_no_overlay = ""
        self._choose()

    @property
    def description(self) -> str:
        if self.permissions.in_place:
            return View.description
        why = self._why_no_overlay
        return f"{MirrorView.description}, since {why}" if why else OverlayView.description

    @contextmanager
    def run(self, function: Callable[[View], T], *, is_first: bool) -> Iterator[Outcome[T]]:
        """Calls `function` in a new process, in a new view. What it wrote lasts as long as the context."""
        folder = self._folder / str(next(self._numbers))
        folder.mkdir()
        view, may = self._new_view(folder, is_first), self.permissions
        uploads = may.uploads and is_first
        network = Network.DOWNLOADS if is_first else Network.LOOPBACK
        network = Network.OPEN if may.network or uploads else network

        def restrained() -> T:
            is_private = type(view) is not View
            Restraints(network.value, uploads, is_private, str(self.shared / folder.name)).impose()
            return function(view)

        try:
            result, refusals = call_confined(view, network, restrained)
            yield Outcome(result, view, refusals)
        finally:
            scratch.remove(folder)

    def _new_view(self, folder: Path, is_first: bool) -> View:
        if is_first and self.permissions.in_place:
            return View(folder, self.shared)
        if self._why_no_overlay:
            return MirrorView(folder, self.shared, self._caches, self.permissions.in_place)
        return OverlayView(folder, self.shared, self._places)

    def _choose(self) -> None:
        try:
            with self.run(lambda view: None, is_first=False):
                return
        except Unavailable as why:
            if self._why_no_overlay:
                raise SetupError(
                    f"This machine cannot keep the script from changing your files: {self._why_no_overlay}, "
                    f"and {why}. Run `check --in-place` in a copy of the folder, with scratch output paths."
                ) from None
            self._why_no_overlay = str(why)
        self._choose()
