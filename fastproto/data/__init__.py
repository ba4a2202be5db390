"""Data sets, blocks, episodes and generated rooms, as NumPy arrays."""
