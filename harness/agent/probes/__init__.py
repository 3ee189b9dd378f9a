"""Find out which libraries a test process really has. There is one file for each framework."""
