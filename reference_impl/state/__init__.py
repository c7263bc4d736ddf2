"""Saving and loading a model and its optimizer, whichever API sharded it."""
