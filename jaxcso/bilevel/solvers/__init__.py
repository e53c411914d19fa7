"""The ways to solve the inner problem."""
