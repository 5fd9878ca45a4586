"""What goes into a key: the weights, the settings, and what a request adds to its tokens."""
