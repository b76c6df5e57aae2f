"""Four small LangGraph applications and a store of their runs. No model or service is called."""
