"""Where jobs run. A backend gives each job an allocation, and starts commands in it."""
