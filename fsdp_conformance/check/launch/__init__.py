"""From a launch line as the user types it to the ranks that `check` starts."""
