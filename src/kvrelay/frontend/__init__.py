"""The engine's client: what the Python API and every server need to serve a model."""
