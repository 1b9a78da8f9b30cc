"""Makes a sweep's cases, with one module for each source of inputs."""
