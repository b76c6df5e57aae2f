"""Where threads come from: attached stores, uploads, pushes and the Checkpointer."""
