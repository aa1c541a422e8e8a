"""Dtypes, array types and programs, and the algebra of indices and scalars."""
