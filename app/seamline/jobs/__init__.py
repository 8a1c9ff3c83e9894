"""The worker, its durable workflows, and the watch over dead workers and waiting jobs."""
