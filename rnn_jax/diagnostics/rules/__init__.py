"""From evidence to findings. docs/troubleshooting.md gives each rule's thresholds."""
