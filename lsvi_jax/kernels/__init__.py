"""Pure functions: arrays in, arrays out, in the inputs' dtype, under any jit, vmap or grad."""
