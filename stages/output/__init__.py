"""What the two output stages share, and what an executor's claim tells them."""
