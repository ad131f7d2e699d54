"""Reads tables. Each source gives its cells as text, and one set of rules says what they mean."""
