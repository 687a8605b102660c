"""Stored formats: bundles, runs, loops, checkpoints and demonstrations."""
