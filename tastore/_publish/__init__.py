"""Making, replacing and deleting whole arrays: build out of sight, then publish in one step."""
