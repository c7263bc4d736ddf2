"""`check`: an unedited training script under the monitors, the invariants and a shadow run."""
