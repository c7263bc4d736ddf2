"""Starting, watching and replacing the processes that are ranks."""
