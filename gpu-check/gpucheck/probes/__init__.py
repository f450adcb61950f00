"""What the checks do. Each function here runs in a process of its own."""
