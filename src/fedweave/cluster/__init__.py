"""`fw.backends.Ray`: shards on the workers of a Ray cluster."""
