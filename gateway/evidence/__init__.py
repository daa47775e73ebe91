"""What a gateway tells of each request when it ends: a line in the request log, and a trace."""
