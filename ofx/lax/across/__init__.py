"""Algorithms along a dimension that is split across devices, for the `on_shard` rules of primitives."""
