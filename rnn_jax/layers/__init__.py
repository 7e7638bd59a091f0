"""Layers that combine cells, and layers without a state."""
