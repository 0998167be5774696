"""Which page of device memory holds what, and which one goes next."""
