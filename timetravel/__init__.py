"""Inspect, correct and resume LangGraph threads."""
