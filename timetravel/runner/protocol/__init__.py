"""The messages, jobs and results that pass between the server and the runner.

It is the only part of the runner that the server imports. So it imports only the standard library,
`formats` and `errors`: no Django, no LangGraph and none of the application's code.
"""
