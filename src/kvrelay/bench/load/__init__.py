"""The benchmarks that keep many requests in flight: throughput, multiturn and trace."""
