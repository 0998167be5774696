"""Turns step plans into results, on a device."""
