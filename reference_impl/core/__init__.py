"""Units, their two collectives and their two passes. Both APIs are built on this."""
