"""Networks that turn concatenated clouds into per-point features."""
