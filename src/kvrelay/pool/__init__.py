"""The shared pool's policy: keys, lookups, loads, saves and failure."""
