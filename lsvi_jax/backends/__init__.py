"""How runs are laid on the hardware, and every workaround for the compiler.

The layout "plain" is a vmap of the rollout as it is written, and is the specification. The others
swap in faster forms of the functions marked `replaceable`, and are tested against it.
"""
