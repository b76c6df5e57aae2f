"""People, roles, tokens, signing in, and masking what they are shown."""
