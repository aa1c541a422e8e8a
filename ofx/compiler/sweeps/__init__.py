"""Chains of products whose matrices are recomputed in tiles and never stored. docs/matrix-cores.md describes them."""
