"""The code that loads and runs graphs, in a child process or in the application. No Django."""
