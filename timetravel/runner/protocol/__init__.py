"""The jobs and results that pass between the server and the runner. They load no graph."""
