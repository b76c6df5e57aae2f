"""Decisions and live actions that an Agent Server or Aegra carries out, through its runs API.

`limits` says what cannot be done that way, `plan` and `edits` work out what to send, `remote` sends
it, and `execution` sees to it that this happens at most once.
"""
