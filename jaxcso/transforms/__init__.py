"""An estimator as a mean over tasks, a link of an optax chain or a loss. The public names are in `jaxcso`."""
