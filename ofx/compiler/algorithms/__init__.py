"""Work that a fuser would not find, as passes that a GPU has kernels for. docs/algorithms.md describes it."""
