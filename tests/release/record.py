"""Writes the files that a release stores, for later ones to open. Run it with that release on PYTHONPATH.

python tests/release/record.py tests/release/COMMIT
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import engine_states
import torch
import torch.distributed as dist

import reference_impl as fsdp

#: Passes, failures, refusals, warnings, unclaimed features, and generated programs with their causes.
CASES = ("--fsdp-suite=uneven,tied,clipping,control_flow,combinations", "-knot combinations or row_11")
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
    if rank == 0:
        torch.save(fsdp.ShardedGradScaler(init_scale=8.0).state_dict(), "scaler.pt")
    dist.destroy_process_group()


def main(folder):
    folder.mkdir(parents=True)
    os.chdir(folder)
    command(folder, "new-adapter", "vendor_adapter")
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(save_engine_state, (f"{scratch}/store",), nprocs=2)
        command(scratch, "run", "-q", "--tb=no", "--fsdp-impl=torch-fsdp2", *CASES)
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
