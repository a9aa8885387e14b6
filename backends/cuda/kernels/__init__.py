"""The Triton kernels. `..attention` prepares their arguments and launches them."""
