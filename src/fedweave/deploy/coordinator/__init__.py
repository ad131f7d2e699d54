"""The coordinator's end of a federation."""
