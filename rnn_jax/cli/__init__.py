"""Flags in, calls out."""
