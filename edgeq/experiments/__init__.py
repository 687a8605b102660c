"""Studies, their results, reports, and the claims of the two papers."""
