"""Markers for the phases of a step. Set REFERENCE_FSDP_LOG=1 to get them on stderr."""

import logging
import os

LOG_SWITCH = "REFERENCE_FSDP_LOG"

_logger = logging.getLogger(__name__.partition(".")[0])
if os.environ.get(LOG_SWITCH, "").strip().lower() not in ("", "0", "false", "off", "no"):
    _logger.addHandler(logging.StreamHandler())
    _logger.setLevel(logging.DEBUG)
    _logger.propagate = False


def log_phase(phase: str, unit_name: str = "") -> None:
    _logger.debug("FSDP::%s%s", phase, f" ({unit_name})" if unit_name else "")
