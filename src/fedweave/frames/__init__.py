"""What a client derives from its own table for a statistic, described as plain data.

A description holds expressions as they were typed. A site parses them itself, and evaluates them
with a short list of NumPy functions, so no code travels and a program never meets text.
"""
