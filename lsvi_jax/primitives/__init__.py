"""What the mathematics is written with. Each function here has a plain meaning."""
