"""`out[mask] = f(x[mask])` without NonZero: compute every row, and keep the selected ones."""
