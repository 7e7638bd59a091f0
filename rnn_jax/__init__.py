"""Recurrent networks in JAX, with a view of the gradient on its way back through time."""

import lazy_loader

# The public names are listed in __init__.pyi and load on first use, so `rnn-jax --help` never waits for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
