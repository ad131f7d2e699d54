"""A site that stays up: its file, its data sets, its inbox, and the service itself."""
