"""One file for each bilevel method, with its equations in the function ``step``."""
