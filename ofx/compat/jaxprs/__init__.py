"""ofx's programs as JAX's interpreters know them: jaxprs, with JAX's primitives and parameter names.

`translation` says each of ofx's primitives in JAX's, and `vocabulary` says each of JAX's in ofx's. A trace of the
user's sees the translation, and a jaxpr is what one such trace records.
"""
