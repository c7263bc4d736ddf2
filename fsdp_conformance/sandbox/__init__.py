"""Runs other people's code so that it changes no file, reaches no service and leaves no process behind."""
