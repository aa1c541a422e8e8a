"""Meshes, the layouts of arrays on them, and what a primitive tells the partitioner."""
