"""One job from file to result."""
