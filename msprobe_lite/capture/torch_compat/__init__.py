"""Wraps the private torch API that capture needs, and hides the differences between torch releases."""
