"""From a traced expression to a plan: normalise, lower and flatten, split, fuse."""
