"""Measurements of the gradient, and the findings drawn from them."""
