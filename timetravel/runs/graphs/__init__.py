"""The graphs that the server knows: their registry, set-up and reloading."""
