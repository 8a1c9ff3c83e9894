"""What a candidate is held to."""
