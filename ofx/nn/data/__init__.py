"""Feeding a training loop."""
