"""The HTTP plumbing that servers and the router share."""
