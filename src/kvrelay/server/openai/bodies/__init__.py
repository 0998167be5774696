"""The bodies of requests. Types are checked here; ranges, by the values that they become."""
