"""Reads the formats in which federated data sets are published."""
