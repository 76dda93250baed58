"""The star pass: centres, generators and intervals, pushed through a program by fused kernels."""
