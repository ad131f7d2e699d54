"""Expressions, the table of intrinsics, and what evaluates, prints and checks them."""
