"""When an earlier job's result can answer a new job. The rules are the same with and without a server."""
