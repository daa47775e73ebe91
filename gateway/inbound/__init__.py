"""A call's way in, for every dialect: who may make it, its body, and the one form of its options."""
