"""What LangGraph's stored bytes mean, read without Django, graph code or imports."""
