"""The gRPC entries, `smg` and `openengine`, and what they share."""
