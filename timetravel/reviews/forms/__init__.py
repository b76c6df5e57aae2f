"""The forms with which a person answers a question and edits a state."""
