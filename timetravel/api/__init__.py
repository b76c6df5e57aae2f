"""The REST API. A view parses, authorises, calls one action or query, and replies."""
