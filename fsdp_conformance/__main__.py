import sys

from fsdp_conformance.cli import main

sys.exit(main())
