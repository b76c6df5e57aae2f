"""What agents import. It loads no Django."""
