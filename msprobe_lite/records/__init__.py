"""What the two hosts tell each other, and its bytes. Only `call` and `call_codec` need torch."""
