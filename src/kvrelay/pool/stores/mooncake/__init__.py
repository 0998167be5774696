"""Mooncake Store: its master, a process's membership, and the store on top of them."""
