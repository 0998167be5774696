"""The benchmarks that keep many requests in flight."""
