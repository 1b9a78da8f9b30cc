"""The precision standards of mindstudio-probe ("upstream"), which fill its CSV columns and decide on request."""
