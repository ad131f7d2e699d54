"""What both ends agree on: messages, manifests and secure aggregation. It does no I/O."""
