"""The backend protocol, the registry and the built-in backends."""
