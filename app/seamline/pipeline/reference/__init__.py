"""The inputs that results are checked on, and what the uploaded model makes of them."""
