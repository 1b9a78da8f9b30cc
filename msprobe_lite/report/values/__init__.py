"""`diff --values`: where the values of two runs first part."""
