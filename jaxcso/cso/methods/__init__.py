"""One file a method. Each holds the equations, and leaves the rest to the oracle."""
