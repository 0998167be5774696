"""Hands the pages of a prompt from a context server straight to a generation server."""
