"""Layers with a head and a loss."""
