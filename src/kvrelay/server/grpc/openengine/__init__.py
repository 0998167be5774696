"""OpenEngine's `Inference` and `Control` services, at revision 1 of its schema."""
