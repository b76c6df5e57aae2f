"""The periodic tasks of runs, each with its interval in seconds."""

from .handover import alert_untaken, confirm_taken

TASKS = [(1, confirm_taken), (5, alert_untaken)]
