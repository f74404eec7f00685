"""What tastore asks of the operating system."""
