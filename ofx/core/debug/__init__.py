"""Errors, the user's source lines, tracebacks and the search for NaN."""
