"""Rewrites from a program to a program."""
