"""Settings, from arguments, the environment and the config file. Needs no torch."""
