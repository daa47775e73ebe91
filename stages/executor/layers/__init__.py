"""The parts that our model definitions share. Each is made from sizes, and gets its weights by `load`."""
