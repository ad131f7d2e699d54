"""The file format of programs and values."""
