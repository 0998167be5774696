"""Moves and checks the bytes of KV pages."""
