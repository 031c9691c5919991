"""Starting ranks, joining them, and giving each its device and cores."""
