"""The heavy operations, and the only place that asks which hardware they run on."""
