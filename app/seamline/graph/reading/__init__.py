"""From an untrusted file to a checked ModelProto. `graph.load` is the way in."""
