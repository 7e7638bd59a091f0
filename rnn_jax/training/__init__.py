"""The step, the loop, optimisers, run folders and sweeps."""
