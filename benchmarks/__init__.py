"""The developers' measurements. `python -m benchmarks` lists them."""
