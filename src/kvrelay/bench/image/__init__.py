"""`bench image`: a prompt with a picture, cold and on each kind of hit."""
