"""Fetches and decodes a request's images, and puts them into its prompt."""
