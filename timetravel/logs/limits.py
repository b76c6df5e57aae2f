"""What one line, one request and one file may hold."""

MAX_LINE_CHARS = 2**20
MAX_DEPTH = 32
MAX_FIELDS = 1000
MAX_ID_CHARS = 500
MAX_REQUEST_LINES = 10_000
MAX_FILE_BYTES = 256 * 2**20  # after decompression
MAX_FILE_LINES = 2_000_000
# A file that is one JSON document is parsed in memory.
MAX_DOCUMENT_BYTES = 16 * 2**20
