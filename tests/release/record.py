"""Writes the test data that pins a release. Run it with that release first on PYTHONPATH.

python tests/release/record.py tests/release/VERSION
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import engine_states
import interface
import torch
import torch.distributed as dist

import reference_impl as fsdp

#: Passes, failures, refusals, warnings and unclaimed features.
SUITES = "uneven,tied,clipping,control_flow"
REASON = "--reason=recorded with the release"


def command(folder, *words):
    subprocess.run([sys.executable, "-m", "fsdp_conformance", *words], cwd=folder, check=False)


def save_engine_state(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    model = engine_states.sharded(engine_states.plain_model())
    optimizer = engine_states.optimizer_for(model)
    engine_states.train(model, optimizer)
    fsdp.save_checkpoint("checkpoint", model, optimizer)
    torch.save(fsdp.local_state_dict(model), f"local-state-{rank}.pt")
    dist.destroy_process_group()


def main(folder):
    folder.mkdir(parents=True)
    os.chdir(folder)
    for part in ("names", "options", "ids", "claims", "modules"):
        data = getattr(interface, part)()
        lines = [json.dumps(dict([item]))[1:-1] for item in data.items()] if part == "names" else None
        text = "{\n" + ",\n".join(lines) + "\n}" if lines else json.dumps(data, indent=0)
        Path(f"{part}.json").write_text(text + "\n")
    command(folder, "new-adapter", "vendor_adapter")
    mutant = "fsdp_conformance.mutants:last_rank_weighs_less"
    command(folder, "fuzz", "--fsdp-impl", mutant, "--findings=1", "--shrink-seconds=5", "--output=.")
    Path("test_finding_1.py").rename("fuzz_finding.py")
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(save_engine_state, (f"{scratch}/store",), nprocs=2)
        command(scratch, "run", "-q", "--tb=no", "--fsdp-impl=torch-fsdp2", f"--fsdp-suite={SUITES}")
        # Tracebacks hold the folders of this machine.
        report = Path(scratch, "reports/latest/report.json").read_text()
        for prefix in (Path(fsdp.__file__).parents[1], Path(torch.__file__).parents[1], sys.base_prefix):
            report = report.replace(f"{prefix}/", "")
        Path("report.json").write_text(report)
        vendor = f"--fsdp-impl={folder}/vendor_adapter.py"
        command(scratch, "run", "-q", vendor, "--fsdp-device=cpu", "--fsdp-suite=uneven")
        command(folder, "expect", f"{scratch}/reports/latest", "--update=vendor_expected.toml", REASON)
    command(folder, "expect", "report.json", "--update=expected.toml", REASON)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
