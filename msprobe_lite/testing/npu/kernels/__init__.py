"""The device's own kernels. They work tile by tile in fp32 and round once, and share no code with the references."""
