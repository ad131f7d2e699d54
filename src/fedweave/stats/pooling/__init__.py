"""Sums over every client's rows, which are all that any statistic here is made of."""
