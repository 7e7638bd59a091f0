"""The engine: everything that concerns time."""
