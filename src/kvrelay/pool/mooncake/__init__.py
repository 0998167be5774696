"""Joining, lending memory to, and running a Mooncake pool."""
