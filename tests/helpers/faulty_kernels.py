"""Builds wrong kernels for tests that inject a fault."""


def corrupting(change):
    """Return a kernel that runs the correct one, and then lets `change` modify its result in place."""

    def kernel(correct, *args, **kwargs):
        change(result := correct(*args, **kwargs))
        return result

    return kernel
