"""Recording, import and export of demonstrations: the `edgeq demos` commands."""
