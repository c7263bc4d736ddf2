"""One result model, its renderings, expectations files and the gate. Nothing here imports torch."""
