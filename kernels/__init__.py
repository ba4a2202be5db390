"""Triton kernels and their launchers, a file per op. Installed as `fastproto._kernels`."""
