"""The passes behind `graph.normalise`."""
