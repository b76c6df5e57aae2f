"""Figures on how the system is doing, their thresholds, and alarms."""
