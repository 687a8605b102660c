"""Grids of runs that resume, on this machine or on a cluster."""
