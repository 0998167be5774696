"""Sends a computed prompt's pages from one server to another."""
