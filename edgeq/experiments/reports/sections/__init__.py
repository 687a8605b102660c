"""The report's sections, each with its text, tables and figures. `outline.py` orders them."""
