"""Serves a model over the network. Each API has a package of its own."""
