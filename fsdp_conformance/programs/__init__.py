"""Generated programs: the factors that they are made of, how they run, and how a failing one is shrunk."""
