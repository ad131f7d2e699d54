"""A computation cut into parts that another system can schedule."""
