"""Loading and running a bundle."""
