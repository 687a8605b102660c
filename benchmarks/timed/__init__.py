"""The parts of `speed.py`. Each yields rows as (name, function, *arguments)."""
