"""The experiment file, and the functions that its tables name."""
