"""Turns requests into tokens, in a process of its own."""
