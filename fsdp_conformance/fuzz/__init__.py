"""Random models and training loops, compared with the oracle."""
