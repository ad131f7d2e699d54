"""Fedweave beside other simulators. Run it with `python -m benchmarks.peers DATA [NAME...]`."""
