"""The faults behind reports/expected/torch-fsdp1*.toml, without the harness. Arguments choose some.

They run with `use_orig_params=True`, or with `False` when the variable FLAT is set.
"""

from launcher import main
from torch_fsdp1_faults import calls, habits, meshes, pairs, sharing, side_paths, state, streams, training  # noqa: F401 - they register themselves

if __name__ == "__main__":
    main()
