"""Supports the clients, configs, dumps and reports of mindstudio-probe, which this package calls upstream."""
