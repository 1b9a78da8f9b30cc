"""Makes, loads and revokes the certificates of mutual TLS."""
