"""Turns requests into step plans: admission, budget, reservations and preemption."""
