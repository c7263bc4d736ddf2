from sandboxing import project  # noqa: F401
