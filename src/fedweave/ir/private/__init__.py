"""The private operators, in which Fedweave's own code samples, clips, sums and adds noise."""
