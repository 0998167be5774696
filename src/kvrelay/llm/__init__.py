"""Picks the concrete classes, runs the engine's process, and turns text into tokens and back."""
