"""The ways into the pipeline: its child process, and what warms that."""
