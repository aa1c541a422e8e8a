"""Geometry in three dimensions."""

from ofx.scipy.spatial import transform

__all__ = ["transform"]
