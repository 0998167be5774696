"""One address for many servers. It speaks HTTP alone, and loads no model."""
