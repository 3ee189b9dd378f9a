"""What a cell pins, which pins fit together, and whether the tests really loaded them."""
