"""The faults behind reports/expected/torch-fsdp2.toml, without the harness. Arguments choose some."""

from launcher import main
from torch_fsdp2_faults import calls, habits, meshes, state, streams, training  # noqa: F401 - they register themselves

if __name__ == "__main__":
    main()
