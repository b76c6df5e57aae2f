"""Loading a graph, and amending and resuming its threads on any saver. No Django."""
