"""Commands: their flags and options files, and what they print."""
