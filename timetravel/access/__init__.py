"""Who may do what: roles, tokens, sign-in links, and keeping secrets out of sight."""
