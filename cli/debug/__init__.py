"""What the debugging commands share: which bus to look at, and how to print what is found there."""
