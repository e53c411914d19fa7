"""`minimize` and `evaluate`. They work on the host, in float64, between compiled calls."""
