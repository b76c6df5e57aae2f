"""`timetravel.Checkpointer`: a LangGraph saver whose store is the archive."""
