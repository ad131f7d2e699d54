"""A shard of a phase's clients, run through one compiled loop or driven from the host."""
