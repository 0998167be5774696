"""Which page holds what, who holds it, and which is evicted next."""
