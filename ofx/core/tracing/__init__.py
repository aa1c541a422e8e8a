"""Arrays, primitives and the traces that transform them: staging, JVP, partial evaluation, transposition, batching."""
