"""The primitives on arrays, a file for each family."""
