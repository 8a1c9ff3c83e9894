"""Loading a model and learning about it: edges, shapes, data dependence, cost."""
