"""What algorithms are made of: `Algorithm`, `Plan`, `Regression` and `backward_pass`."""
