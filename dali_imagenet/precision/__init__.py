"""Number formats: the precision object, and the apex-style classes that it is made of."""
