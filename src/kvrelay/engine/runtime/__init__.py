"""Builds an engine from the settings, and runs its processes."""
