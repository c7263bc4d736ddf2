"""Importing the user's code and our own, and changing libraries as they are imported."""
