"""`jit`, and the ways to look at what it compiles."""
