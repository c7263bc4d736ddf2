"""Shows the `gpu` environment the caller's torch. `system_site_packages` misses a virtual environment's."""

import shutil
import subprocess
import sys
from typing import Any

from tox.plugin import impl
from tox.tox_env.errors import Fail

_FIND_TORCH = "import importlib.metadata as m; print(m.distribution('torch').locate_file(''))"


@impl
def tox_on_install(tox_env: Any) -> None:
    if tox_env.name != "gpu":
        return
    for python in filter(None, (shutil.which("python"), sys.executable)):
        if folder := subprocess.run([python, "-c", _FIND_TORCH], capture_output=True, text=True).stdout:
            (tox_env.env_site_package_dir() / "machine_torch.pth").write_text(folder)
            return
    raise Fail("`python` has no torch. Activate the environment whose torch works with this machine's GPUs.")
