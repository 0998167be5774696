"""`bench reuse`: one prompt at a time, cold and on each kind of hit."""
