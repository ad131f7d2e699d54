"""The learning algorithms, one file for each paper."""
