"""What everything shares: the estimator protocol, argument checks and trees."""
