"""The pages. A view parses, authorises, calls one action or query, and renders."""
