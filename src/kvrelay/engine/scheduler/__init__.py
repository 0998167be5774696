"""Plans each step: admission, the token budget, loads, saves and preemption."""
