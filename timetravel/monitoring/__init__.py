"""Health figures, and notifications for people and applications."""
