"""The tabs of the step panel that explain a thread. Each module has a `panel`."""
