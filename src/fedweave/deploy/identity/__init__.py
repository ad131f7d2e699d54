"""Who takes part in a federation: each party's key, and the roster."""
