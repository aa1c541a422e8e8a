"""Special functions, each defined by a formula in other primitives."""
