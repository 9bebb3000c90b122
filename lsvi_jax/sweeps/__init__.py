"""Many runs: the request, its layout on the hardware, the compiled work and its scheduling."""
