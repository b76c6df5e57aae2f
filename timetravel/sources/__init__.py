"""Reading attached stores with plain, read-only SQL, and keeping the archive in step."""
