"""Learning from a table: its survey, its features and target, and the built-in models."""
