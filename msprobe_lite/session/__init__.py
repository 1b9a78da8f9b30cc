"""The wiring of the training side. It loads neither Twisted nor pandas."""
