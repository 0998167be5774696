"""The places where pages can be kept, behind one small protocol."""
