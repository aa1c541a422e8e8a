"""The languages that kernels are written in, which know neither programs nor backends."""
