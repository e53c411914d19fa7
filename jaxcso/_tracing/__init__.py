"""The only code that reads or edits a jaxpr. jax changes its primitives without notice."""
