"""Measured results, as the records that studies store and reports read."""
