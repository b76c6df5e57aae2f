"""How much of one stored value is read. `docs/sources.md` states these to users."""

MAX_VALUE_BYTES = 64 * 2**20
MAX_ELEMENTS = 2_000_000
MAX_DEPTH = 200
# Each object inside an object is a msgpack document of its own, which costs C stack to open.
MAX_OBJECT_DEPTH = 32
# All of a checkpoint's `branch:` and `join:` channels, which hold only node names.
MAX_ROUTING_BYTES = 2**20
