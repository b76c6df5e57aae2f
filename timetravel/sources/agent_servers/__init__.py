"""Agent Servers and Aegra, reached through their API. `backends/agent_server.py` syncs them."""
