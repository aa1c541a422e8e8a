"""From kernel IR to LLVM IR and object code."""
