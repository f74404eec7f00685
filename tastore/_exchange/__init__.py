"""Getting arrays into and out of other tools."""
