"""The variables by which `accelerate launch` hands a YAML config to a script, as Accelerate works them out.

That happens in a process of its own: Accelerate must not see the machine before `torch.cuda` is redirected.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

from fsdp_conformance.errors import SetupError

_PREFIXES = ("ACCELERATE_", "FSDP_", "PARALLELISM_")


def launch_variables(config: Path, world_size: int) -> dict[str, str]:
    subject = f"--accelerate-config {config}"
    if find_spec("accelerate") is None:
        raise SetupError(f"{subject}: Accelerate is not installed. Run `pip install accelerate`.")
    if not config.is_file():
        raise SetupError(f"{subject}: no such file.")
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            variables = pool.submit(_ask_accelerate, config, world_size).result()
        except Exception as error:
            raise SetupError(
                f"{subject}: Accelerate cannot use it. {type(error).__name__}: {error}"
            ) from None
    if "ACCELERATE_USE_FSDP" not in variables:
        raise SetupError(f"{subject}: it does not turn FSDP on. Set `distributed_type: FSDP`.")
    return variables


def _ask_accelerate(config: Path, world_size: int) -> dict[str, str]:
    from accelerate.commands import launch

    os.environ.pop("ACCELERATE_USE_FSDP", None)
    words = [f"--config_file={config}", f"--num_processes={world_size}", "--num_machines=1", "script.py"]
    arguments = launch._validate_launch_command(launch.launch_command_parser().parse_args(words))[0]
    # It would connect to the config's port to see whether that is free. The check has a port of its own.
    with mock.patch("accelerate.utils.launch.is_port_in_use", return_value=False):
        variables = launch.prepare_multi_gpu_env(arguments)
    return {name: value for name, value in variables.items() if name.startswith(_PREFIXES)}
