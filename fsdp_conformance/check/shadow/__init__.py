"""The second run of the script, in which stand-ins for FSDP keep every parameter unsharded."""
