"""Stand-ins for the programs with which a job script asks about its GPUs and reaches its nodes.

The real `srun` and `sbatch` would run the script on the cluster, outside the sandbox.
"""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

from fsdp_conformance.check.launch import hand_over

_SLURM_OPTIONS = {
    "SLURM_NNODES": r"(?:--nodes[= ]|-N ?)",
    "SLURM_NTASKS": r"(?:--ntasks[= ]|-n ?)",
    "SLURM_NTASKS_PER_NODE": r"--(?:n?tasks-per-node)[= ]",
    "SLURM_GPUS_PER_NODE": r"(?:--gpus-per-node[= ]|--gres[= ]gpu:)(?:[a-zA-Z][\w.-]*:)?",
    "SLURM_CPUS_PER_TASK": r"(?:--cpus-per-task[= ]|-c ?)",
}
#: The next word is their value, even where a program or a file has that name.
_TAKES_A_NAME = re.compile(
    r"-[JpAqCoeiDw]|--(job-name|partition|account|qos|constraint|output|error|input|chdir|nodelist|comment)"
)
_LONGEST_SCRIPT = 2**20


def provide(folder: Path, words: Iterable[str], device: str) -> dict[str, str]:
    """Writes the programs to `folder`. Returns the variables that the command needs to find them."""
    for name in ("srun", "sbatch", "scontrol", *(["nvidia-smi"] if device == "sim" else [])):
        (folder / name).write_text(
            f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m {__name__} {name} "$@"\n'
        )
        (folder / name).chmod(0o755)
    variables = {"PATH": os.pathsep.join([str(folder), os.getenv("PATH", os.defpath)])}
    # Last, so that a launcher is found where the environment was not activated.
    variables["PATH"] += os.pathsep + os.path.dirname(sys.executable)
    directives = [directive for word in words for directive in _directives(word)]
    return variables | _allocation(" ".join(directives)) if directives else variables


def _allocation(options: str) -> dict[str, str]:
    found = {
        name: match[1]
        for name, pattern in _SLURM_OPTIONS.items()
        if (match := re.search(rf"(?:^|\s){pattern}(\d+)", options))
    }
    variables = {name: value for name, value in os.environ.items() if name.startswith("SLURM_")} | found
    nodes = int(variables.get("SLURM_NNODES", "1"))
    tasks = int(found.get("SLURM_NTASKS", nodes * int(variables.get("SLURM_NTASKS_PER_NODE", "1"))))
    if "SLURM_NTASKS" in variables and not found.keys() & {"SLURM_NNODES", "SLURM_NTASKS_PER_NODE"}:
        tasks = int(variables["SLURM_NTASKS"])
    gpus = (
        {"SLURM_GPUS_ON_NODE": variables["SLURM_GPUS_PER_NODE"]} if "SLURM_GPUS_PER_NODE" in variables else {}
    )
    return {
        **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), "1"),
        "SLURM_JOB_NAME": "check",
        "SLURM_SUBMIT_DIR": os.getcwd(),
        **variables,
        **gpus,
        **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), str(nodes)),
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), str(tasks)),
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), "localhost"),
        **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0"),
    }


def _split(words: list[str], starts_command: Callable[[str], object]) -> tuple[list[str], list[str]]:
    """Slurm's options, and the command after them."""
    for index, (before, word) in enumerate(pairwise(["", *words])):
        if not word.startswith("-") and not _TAKES_A_NAME.fullmatch(before) and starts_command(word):
            return words[:index], words[index:]
    sys.exit(f"No program or job script was found in: {shlex.join(words)}")


def _run_first_task(words: list[str]) -> NoReturn:
    options, command = _split(words, shutil.which)
    variables = _allocation(" ".join(options))
    nodes, tasks = int(variables["SLURM_NNODES"]), int(variables["SLURM_NTASKS"])
    if tasks > 1:
        variables[hand_over.SIZES] = f"{nodes} {max(1, tasks // nodes)}"
    os.execvpe(command[0], command, os.environ | variables)


def _run_job(words: list[str]) -> NoReturn:
    options, script = _split(words, os.path.isfile)
    variables = _allocation(" ".join([*options, *_directives(script[0])]))
    os.execvpe("bash", ["bash", *script], os.environ | variables)


def _describe_gpus(words: list[str]) -> None:
    query = next((word.partition("=")[2] for word in words if word.startswith("--query-gpu=")), "")
    count = json.loads(os.environ[hand_over.VARIABLE])["device_count"]
    if query and not any("noheader" in word for word in words):
        print(query)
    for index in range(count):
        facts = {"index": index, "count": count, "name": "simulated accelerator", "compute_cap": "8.0"}
        answers = ", ".join(str(facts.get(field, "[N/A]")) for field in query.split(","))
        print(answers if query else f"GPU {index}: simulated accelerator")


def _directives(path: str) -> list[str]:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return []
    with open(path, errors="replace") as file:
        return re.findall(r"(?m)^#SBATCH(.*)", file.read(_LONGEST_SCRIPT))


def _main(name: str, *words: str) -> None:
    if name == "scontrol":
        is_for_hosts = words[:1] == ("show",) and words[1:2] in (("hostname",), ("hostnames",))
        print("localhost\n" * int(os.getenv("SLURM_NNODES", "1")) * is_for_hosts, end="")
    else:
        {"srun": _run_first_task, "sbatch": _run_job, "nvidia-smi": _describe_gpus}[name](list(words))


if __name__ == "__main__":
    _main(*sys.argv[1:])
