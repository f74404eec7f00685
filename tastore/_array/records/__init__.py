"""Records: several fields under one log. Each field is read by the ops of an array."""
