"""The project's targets for speed and memory. Run them with `python -m benchmarks [NAME...]`."""
