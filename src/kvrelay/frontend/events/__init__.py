"""KV events, from which other routers learn what this server has cached."""
