"""Reports: results are read, grouped, tested against the papers' claims, and rendered."""
