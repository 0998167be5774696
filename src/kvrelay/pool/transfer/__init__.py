"""Copies pages between a device and host memory, and checks them."""
