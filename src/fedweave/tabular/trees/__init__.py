"""Gradient-boosted trees, grown from histograms that are summed over the clients.

Everything that is summed is an integer, and a row's share depends on that row alone. So the trees
are the same however the rows are dealt, in whatever order they are added, and under secure sums.
"""
