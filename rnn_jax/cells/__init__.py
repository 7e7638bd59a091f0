"""One step of mathematics each: equations, forward and backward."""
