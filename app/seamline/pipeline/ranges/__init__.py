"""The ranges of the inputs, and the bounds that follow from them."""
