"""`kvrelay plan`: what a pool of each size would give a trace, worked out with no server."""
