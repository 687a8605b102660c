"""Memory and latency, measured in fresh processes without torch."""
