"""The program that runs kernels in Triton's interpreter. Only its own process may import these modules."""
