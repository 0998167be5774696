"""Makes several ranks act as one engine."""
