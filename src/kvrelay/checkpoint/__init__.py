"""Finds, fetches and checks a model's files, without torch."""
