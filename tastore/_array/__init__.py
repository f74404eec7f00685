"""The public classes, and the ops behind them, which apply TensorFlow's rules to a store."""
